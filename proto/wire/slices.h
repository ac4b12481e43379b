// Cords to and from gRPC's slices. Each keeps the other's memory alive, and copies no large piece.

#ifndef ATTND_PROTO_WIRE_SLICES_H_
#define ATTND_PROTO_WIRE_SLICES_H_

#include "absl/strings/cord.h"
#include "grpcpp/support/byte_buffer.h"

namespace attnd::wire {

grpc::ByteBuffer ToSlices(const absl::Cord& bytes);
// Empties `slices`.
absl::Cord TakeSlices(grpc::ByteBuffer& slices);
// The same from gRPC's C interface. It leaves the slices where they are.
absl::Cord ShareSlices(const grpc_slice_buffer& slices);

}  // namespace attnd::wire

#endif  // ATTND_PROTO_WIRE_SLICES_H_
