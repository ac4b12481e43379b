add_library(attnd_cli bench.cc bench_report.cc input_files.cc inspect.cc layout.cc npy.cc npz.cc
                      run.cc safetensors.cc saved_array.cc tensor_file.cc)
add_library(attnd::cli ALIAS attnd_cli)
target_link_libraries(attnd_cli PUBLIC attnd::client
                                PRIVATE attnd::wire nlohmann_json::nlohmann_json PkgConfig::libzip)

add_executable(attnctl main.cc)
target_link_libraries(attnctl PRIVATE attnd::cli CLI11::CLI11)

attnd_unity(attnd_cli)
attnd_sanitize_lightly(attnctl)
# Parsing flags and JSON is slow to optimise, and quick enough without. Tensors are moved, and a
# benchmark's steps are taken, by attnd::client.
target_compile_options(attnd_cli PRIVATE -O0)
target_compile_options(attnctl PRIVATE -O0)
# This one visits every element of a tensor.
set_source_files_properties(saved_array.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON
                                                      COMPILE_OPTIONS -O2)
