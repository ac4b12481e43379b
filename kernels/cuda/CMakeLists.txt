# attnd_add_cuda(NAME CODES arch=...,code=... SOURCES ...) adds kernels to the library.
function(attnd_add_cuda name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "CODES;SOURCES")
  list(TRANSFORM arg_CODES PREPEND "-gencode=")
  add_library(${name} OBJECT ${arg_SOURCES})
  set_target_properties(${name} PROPERTIES CUDA_ARCHITECTURES OFF)
  target_include_directories(${name} PRIVATE "${ATTND_ROOT}")
  target_compile_options(${name} PRIVATE ${arg_CODES} --expt-relaxed-constexpr
                                         -Xptxas=--warn-on-spills)
  target_sources(attnd_kernels PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

# The PTX lets a driver compile these for GPUs that are newer than Hopper.
attnd_add_cuda(attnd_cuda_any
  CODES arch=compute_80,code=sm_80 arch=compute_80,code=compute_80 arch=compute_90,code=sm_90
  SOURCES select/hierarchical.cu select/list_blocks.cu softmax/merge.cu softmax/plain.cu
          softmax/write_pages.cu)
attnd_add_cuda(attnd_cuda_hopper
  CODES arch=compute_90a,code=sm_90a
  SOURCES softmax/hopper/attend.cu)

target_sources(attnd_kernels PRIVATE
  cuda_backend.cc handles.cc launch_queue.cc softmax/hopper/tensor_maps.cc softmax/runner.cc)
target_compile_definitions(attnd_kernels PRIVATE ATTND_WITH_CUDA)
# The static runtime opens the driver only when asked, so the program starts where there is none.
target_link_libraries(attnd_kernels PRIVATE CUDA::cudart_static)
