add_library(attnd_cli bench.cc bench_report.cc input_files.cc inspect.cc layout.cc npy.cc npz.cc
                      run.cc safetensors.cc saved_array.cc tensor_file.cc top.cc)
add_library(attnd::cli ALIAS attnd_cli)
target_link_libraries(attnd_cli PUBLIC attnd::client
                                PRIVATE attnd::wire nlohmann_json::nlohmann_json PkgConfig::libzip)

add_executable(attnctl main.cc)
target_link_libraries(attnctl PRIVATE attnd::cli CLI11::CLI11)

attnd_unity(attnd_cli)
attnd_sanitize_lightly(attnctl)
if(ATTND_SANITIZE) # Parsing JSON is slow to optimise, and this build isn't shipped.
  target_compile_options(attnd_cli PRIVATE -O0)
endif()
