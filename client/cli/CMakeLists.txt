add_library(attnd_cli file.cc inspect.cc run.cc safetensors.cc)
add_library(attnd::cli ALIAS attnd_cli)
target_link_libraries(attnd_cli PUBLIC attnd::client
                                PRIVATE attnd::wire absl::cleanup nlohmann_json::nlohmann_json)

add_executable(attnctl main.cc)
target_link_libraries(attnctl PRIVATE attnd::cli CLI11::CLI11)
