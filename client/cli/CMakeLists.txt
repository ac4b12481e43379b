add_library(attnd_cli bench.cc bench_report.cc inspect.cc run.cc safetensors.cc)
add_library(attnd::cli ALIAS attnd_cli)
target_link_libraries(attnd_cli PUBLIC attnd::client
                                PRIVATE attnd::wire nlohmann_json::nlohmann_json)

add_executable(attnctl main.cc)
target_link_libraries(attnctl PRIVATE attnd::cli CLI11::CLI11)

attnd_unity(attnd_cli)
attnd_sanitize_lightly(attnctl)
# Parsing flags and JSON is slow to optimise, and quick enough without. Tensors are moved, and a
# benchmark's steps are taken, by attnd::client.
target_compile_options(attnd_cli PRIVATE -O0)
target_compile_options(attnctl PRIVATE -O0)
