#include "proto/wire/slices.h"

#include <cstddef>
#include <memory>
#include <utility>
#include <vector>

#include "common/bytes.h"
#include "grpc/slice.h"
#include "grpcpp/support/slice.h"

namespace attnd::wire {
namespace {

// Up to this size, one copy costs less than keeping track of pieces.
constexpr size_t kMostCopiedBytes = 32 << 10;

absl::Cord CordOfSlices(std::vector<grpc::Slice> slices) {
  const auto kept = std::make_shared<std::vector<grpc::Slice>>(std::move(slices));
  absl::Cord bytes;
  for (const grpc::Slice& slice : *kept) {
    bytes.Append(Borrow({reinterpret_cast<const std::byte*>(slice.begin()), slice.size()}, kept));
  }
  return bytes;
}

}  // namespace

grpc::ByteBuffer ToSlices(const absl::Cord& bytes) {
  std::vector<grpc::Slice> slices;
  if (bytes.size() <= kMostCopiedBytes) {
    grpc_slice copy = grpc_slice_malloc(bytes.size());
    CopyBytes(bytes, reinterpret_cast<std::byte*>(GRPC_SLICE_START_PTR(copy)));
    slices.emplace_back(copy, grpc::Slice::STEAL_REF);
  } else {
    const auto release = [](void* kept) { delete static_cast<absl::Cord*>(kept); };
    for (const absl::string_view piece : bytes.Chunks()) {
      slices.emplace_back(const_cast<char*>(piece.data()), piece.size(), release,
                          new absl::Cord(bytes));
    }
  }
  return {slices.data(), slices.size()};
}

absl::Cord TakeSlices(grpc::ByteBuffer& slices) {
  std::vector<grpc::Slice> taken;
  if (slices.Valid() && !slices.Dump(&taken).ok()) taken.clear();
  slices.Clear();
  return CordOfSlices(std::move(taken));
}

absl::Cord ShareSlices(const grpc_slice_buffer& slices) {
  std::vector<grpc::Slice> shared;
  shared.reserve(slices.count);
  for (size_t i = 0; i < slices.count; ++i) {
    shared.emplace_back(slices.slices[i], grpc::Slice::ADD_REF);
  }
  return CordOfSlices(std::move(shared));
}

}  // namespace attnd::wire
