# Options and compiler settings, shared by the whole project and by a build of kernels/ alone.
include_guard(GLOBAL)

set(ATTND_CUDA AUTO CACHE STRING "Build the CUDA backend: ON, OFF, or AUTO if there is an nvcc")
set(ATTND_CUDA_ARCHITECTURES "80;90" CACHE STRING "GPUs to compile for, such as 80;90;100;120")
set(ATTND_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")
option(ATTND_BUILD_TESTS "Build the tests" ON)
option(ATTND_FUZZ "Give libFuzzer its feedback, which needs Clang" OFF)
option(ATTND_UNITY "Compile each library or test program as one file" ON)

get_filename_component(ATTND_ROOT "${CMAKE_CURRENT_LIST_DIR}" DIRECTORY)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${CMAKE_BINARY_DIR}/bin")

find_program(ATTND_CCACHE ccache)
if(ATTND_CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER "${ATTND_CCACHE}")
  set(CMAKE_CUDA_COMPILER_LAUNCHER "${ATTND_CCACHE}")
endif()

# Designated initialisers leave out fields that have defaults, on purpose.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")
# Nothing replaces the library's own functions, so they may be inlined.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-fno-semantic-interposition>")

if(ATTND_SANITIZE)
  add_compile_options(
    "$<$<COMPILE_LANGUAGE:CXX>:-fsanitize=${ATTND_SANITIZE};-fno-sanitize-recover=all>"
    "$<$<COMPILE_LANGUAGE:CXX>:-fno-omit-frame-pointer>")
  add_link_options("-fsanitize=${ATTND_SANITIZE}")
endif()
if(ATTND_SANITIZE STREQUAL "thread")
  add_compile_options("-include${ATTND_ROOT}/tests/support/tsan_locks.h")
  add_compile_definitions(HWY_COMPILE_ONLY_STATIC) # One set of vector instructions will do.
endif()

# Most of a file's time in the compiler, and in clang-tidy, goes on the headers that it shares with
# its neighbours. This joins each target's C++ files, whose local names must therefore differ.
function(attnd_unity)
  set_target_properties(${ARGN} PROPERTIES UNITY_BUILD ${ATTND_UNITY} UNITY_BUILD_BATCH_SIZE 0)
endfunction()

# UndefinedBehaviorSanitizer doubles the time to compile. This spares targets that are mostly
# others' code, such as generated messages, and leaves them AddressSanitizer.
function(attnd_sanitize_lightly)
  if(ATTND_SANITIZE)
    foreach(target IN LISTS ARGN)
      target_compile_options(${target} PRIVATE -O0 -fno-sanitize=undefined)
    endforeach()
  endif()
endfunction()

include("${CMAKE_CURRENT_LIST_DIR}/Cuda.cmake")
