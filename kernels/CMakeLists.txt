cmake_minimum_required(VERSION 3.22)
project(attnd_kernels LANGUAGES CXX)

include("${CMAKE_CURRENT_LIST_DIR}/../cmake/Settings.cmake")

find_package(absl CONFIG REQUIRED)
find_package(hwy CONFIG REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)

# Tensors, operators and checks: all that a client needs.
add_library(attnd_types calls.cc check/call.cc check/modifiers.cc check/scan.cc check/softmax.cc check/tensor.cc
                        convert.cc operator.cc types/tensor.cc)
add_library(attnd::types ALIAS attnd_types)
target_include_directories(attnd_types PUBLIC "$<BUILD_INTERFACE:${ATTND_ROOT}>")
target_compile_features(attnd_types PUBLIC cxx_std_20)
target_link_libraries(attnd_types PUBLIC absl::cord absl::inlined_vector absl::span absl::status
                                         absl::statusor absl::str_format absl::strings)

add_library(attnd_kernels
  backend.cc
  check/device.cc
  cpu/attend.cc
  cpu/backward.cc
  cpu/block_math.cc
  cpu/cgroup.cc
  cpu/cpu_backend.cc
  cpu/host.cc
  cpu/means.cc
  cpu/modifiers.cc
  cpu/pages.cc
  cpu/scan.cc
  cpu/scan_head.cc
  cpu/scan_math.cc
  cpu/select.cc
  plan/recurrent/problem.cc
  plan/softmax/backward_problem.cc
  plan/softmax/block_runs.cc
  plan/softmax/kept_plans.cc
  plan/softmax/key_tiles.cc
  plan/softmax/launches.cc
  plan/softmax/means.cc
  plan/softmax/video_sparse.cc
  plan/softmax/plan.cc
  plan/softmax/plan_balance.cc
  plan/softmax/problem.cc)
add_library(attnd::kernels ALIAS attnd_kernels)
target_link_libraries(attnd_kernels
  PUBLIC attnd::types absl::function_ref
  PRIVATE absl::cleanup hwy::hwy OpenMP::OpenMP_CXX)

if(ATTND_WITH_CUDA)
  add_subdirectory(cuda)
endif()

attnd_unity(attnd_types attnd_kernels)
# Highway compiles each of these once for every instruction set, by including it in itself.
set(vector_math cpu/block_math.cc cpu/scan_math.cc)
set_source_files_properties(${vector_math} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
if(ATTND_SANITIZE MATCHES address) # Loads and stores are still checked. Any more would spill every vector.
  set_source_files_properties(${vector_math} PROPERTIES COMPILE_OPTIONS
    "-O2;-fno-sanitize=undefined;-fno-sanitize-address-use-after-scope")
elseif(ATTND_SANITIZE) # They work on one thread's own copies, and would take most of the time.
  set_source_files_properties(${vector_math} PROPERTIES COMPILE_OPTIONS "-O2;-fno-sanitize=thread")
endif()
