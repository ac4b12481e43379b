cmake_minimum_required(VERSION 3.22)
project(attnd_examples LANGUAGES CXX)

find_package(attnd 0.1 REQUIRED)

add_executable(session session.cc)
target_link_libraries(session PRIVATE attnd::client)

add_executable(in_process in_process.cc)
target_link_libraries(in_process PRIVATE attnd::kernels)
