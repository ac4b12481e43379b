cmake_minimum_required(VERSION 3.22)
project(attnd_kernels LANGUAGES CXX)

include("${CMAKE_CURRENT_LIST_DIR}/../cmake/Settings.cmake")

find_package(absl CONFIG REQUIRED)

# Tensors, operators and checks: all that a client needs.
add_library(attnd_types calls.cc check.cc operator.cc tensor.cc)
add_library(attnd::types ALIAS attnd_types)
target_include_directories(attnd_types PUBLIC "${ATTND_ROOT}")
target_link_libraries(attnd_types PUBLIC absl::inlined_vector absl::span absl::status
                                         absl::statusor absl::str_format absl::strings)
