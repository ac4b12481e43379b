# attnd_add_cuda(NAME CODES arch=...,code=... SOURCES ...) adds kernels to the library.
function(attnd_add_cuda name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "CODES;SOURCES")
  list(TRANSFORM arg_CODES PREPEND "-gencode=")
  add_library(${name} OBJECT ${arg_SOURCES})
  set_target_properties(${name} PROPERTIES CUDA_ARCHITECTURES OFF)
  target_include_directories(${name} PRIVATE "${ATTND_ROOT}")
  target_compile_options(${name} PRIVATE ${arg_CODES} --expt-relaxed-constexpr)
  target_sources(attnd_kernels PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

# The PTX of the oldest architecture lets a driver compile these for any newer GPU.
set(architectures ${ATTND_CUDA_ARCHITECTURES})
list(SORT architectures COMPARE NATURAL)
list(GET architectures 0 oldest)
list(TRANSFORM architectures REPLACE ".+" "arch=compute_\\0,code=sm_\\0" OUTPUT_VARIABLE codes)
list(INSERT codes 1 "arch=compute_${oldest},code=compute_${oldest}")
if(90 IN_LIST architectures)
  set_source_files_properties(cuda_backend.cc TARGET_DIRECTORY attnd_kernels
                              PROPERTIES COMPILE_DEFINITIONS ATTND_WITH_SM90)
endif()

attnd_add_cuda(attnd_cuda_any CODES ${codes} SOURCES
  recurrent/chunked/channel_gradients.cu
  recurrent/chunked/gradients.cu
  recurrent/chunked/prepare.cu
  recurrent/chunked/prepare_channels.cu
  recurrent/chunked/rows.cu
  recurrent/chunked/scan_portable.cu
  recurrent/plain.cu
  recurrent/plain_backward.cu
  recurrent/token.cu
  select/hierarchical.cu
  select/list_blocks.cu
  select/means.cu
  select/moba.cu
  softmax/backward_passes.cu
  softmax/backward_plain.cu
  softmax/band/kernels.cu
  softmax/bias_gradient.cu
  softmax/decode/attend.cu
  softmax/float32/attend.cu
  softmax/float32/backward.cu
  softmax/int8/passes.cu
  softmax/merge.cu
  softmax/plain.cu
  softmax/portable/attend.cu
  softmax/portable/backward.cu
  softmax/portable/gather.cu
  softmax/write_pages.cu)
attnd_add_cuda(attnd_cuda_hopper CODES arch=compute_90a,code=sm_90a SOURCES
  recurrent/chunked/fused_gradients.cu
  recurrent/chunked/scan_hopper.cu
  softmax/decode/latent.cu
  softmax/hopper/attend.cu
  softmax/hopper/backward.cu)

target_sources(attnd_kernels PRIVATE
  cuda_backend.cc
  growing_memory.cc
  handles.cc
  launch_queue.cc
  recurrent/chunked/runner.cc
  recurrent/runner.cc
  shared_memory.cc
  softmax/backward_runner.cc
  softmax/band/runner.cc
  softmax/hopper/tensor_maps.cc
  softmax/runner.cc)
target_compile_definitions(attnd_kernels PRIVATE ATTND_WITH_CUDA)
# The static runtime opens the driver only when asked, so the program starts where there is none.
target_link_libraries(attnd_kernels PRIVATE CUDA::cudart_static)
