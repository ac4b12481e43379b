# Turns CUDA on as ATTND_CUDA asks, and says in ATTND_WITH_CUDA whether it is. CMake wants a language
# enabled in the top folder of a build.

set(ATTND_WITH_CUDA ${ATTND_CUDA})
if(ATTND_CUDA STREQUAL "AUTO")
  include(CheckLanguage)
  check_language(CUDA)
  if(NOT CMAKE_CUDA_COMPILER)
    message(STATUS "No nvcc was found, so attnd will run on the CPU alone")
    set(ATTND_WITH_CUDA OFF)
  endif()
endif()

if(ATTND_WITH_CUDA)
  enable_language(CUDA)
  if(CMAKE_VERSION VERSION_LESS 3.25.2) # These do not know that nvcc has C++20.
    set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
    set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  endif()
  find_package(CUDAToolkit 12.4 REQUIRED)
endif()
