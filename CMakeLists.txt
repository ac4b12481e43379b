cmake_minimum_required(VERSION 3.22)
project(attnd VERSION 0.1.0 LANGUAGES C CXX)

include(GNUInstallDirs)
include(cmake/Settings.cmake)
include(cmake/Dependencies.cmake)

add_subdirectory(kernels)
add_subdirectory(common)
add_subdirectory(proto)
add_subdirectory(server)
add_subdirectory(embedded)
add_subdirectory(client/cpp)
add_subdirectory(client/cli)
add_subdirectory(bench)

include(cmake/Install.cmake)

if(ATTND_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
