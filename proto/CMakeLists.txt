set(generated_dir "${CMAKE_BINARY_DIR}/generated")
file(MAKE_DIRECTORY "${generated_dir}")

set(protos attnd/errors/v1/status attnd/storage/v1/checkpoint attnd/v1/attention_service attnd/v1/buffer attnd/v1/local
           attnd/v1/operator attnd/v1/session attnd/v1/tensor)
set(generated)
foreach(proto IN LISTS protos)
  list(APPEND generated "${generated_dir}/${proto}.pb.cc" "${generated_dir}/${proto}.pb.h")
endforeach()
list(TRANSFORM protos APPEND .proto)

# Messages only. Both ends call gRPC with bytes, through wire/, and so need no generated stubs.
add_custom_command(
  OUTPUT ${generated}
  COMMAND protobuf::protoc --proto_path=. "--cpp_out=${generated_dir}" ${protos}
  DEPENDS ${protos}
  WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}"
  VERBATIM)

add_library(attnd_proto ${generated})
add_library(attnd::proto ALIAS attnd_proto)
target_include_directories(attnd_proto SYSTEM PUBLIC "$<BUILD_INTERFACE:${generated_dir}>")
target_link_libraries(attnd_proto PUBLIC protobuf::libprotobuf)
attnd_sanitize_lightly(attnd_proto)

add_library(attnd_wire wire/codec.cc wire/kinds.cc wire/linger.cc wire/local_channel.cc
                       wire/slices.cc wire/status.cc wire/tensor.cc wire/transport.cc)
add_library(attnd::wire ALIAS attnd_wire)
target_link_libraries(attnd_wire PUBLIC attnd::common attnd::proto gRPC::grpc++ PRIVATE absl::base)
attnd_unity(attnd_wire)
