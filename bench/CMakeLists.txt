add_executable(attnd_bench device.cc main.cc rows.cc scan_rows.cc)
target_link_libraries(attnd_bench PRIVATE attnd::kernels)
