# What the server and the clients share, apart from the wire format.
add_library(attnd_common error_info.cc file.cc path.cc printable.cc safetensors_header.cc text.cc
                         version.cc)
add_library(attnd::common ALIAS attnd_common)
target_link_libraries(attnd_common PUBLIC attnd::types absl::cord absl::function_ref absl::time)
target_compile_definitions(attnd_common PRIVATE ATTND_VERSION="${attnd_VERSION}")
attnd_unity(attnd_common)
