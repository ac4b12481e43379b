#include "client/cpp/buffer.h"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <utility>

#include "client/cpp/gpu.h"
#include "client/cpp/link.h"
#include "client/cpp/stripes.h"
#include "client/cpp/timeout.h"
#include "kernels/check/refuse.h"
#include "kernels/status_macros.h"
#include "proto/wire/tensor.h"
#include "proto/wire/transport.h"

namespace attnd {
namespace {

constexpr size_t kCopyingThreads = 8;

absl::StatusOr<std::shared_ptr<std::byte>> MapOnHost(const FileDescriptor& file, size_t bytes) {
  void* start =
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, file.get(), 0);
  if (start == MAP_FAILED) return absl::ErrnoToStatus(errno, "Cannot map the buffer");
  return std::shared_ptr<std::byte>(static_cast<std::byte*>(start),
                                    [bytes](std::byte* mapped) { munmap(mapped, bytes); });
}

}  // namespace

absl::StatusOr<Buffer> Buffer::Create(std::shared_ptr<Link> link, int64_t size,
                                      v1::Location location, const BufferOptions& options) {
  v1::CreateBufferRequest request;
  request.set_size(size);
  request.set_location(location);
  if (options.ttl) wire::PutDuration(*options.ttl, *request.mutable_ttl());
  v1::CreateBufferResponse response;
  ATTND_RETURN_IF_ERROR(
      options.replica.empty()
          ? link->CallHome(wire::kCreateBuffer, request, response, /*retry=*/false)
          : link->main().Call(wire::kCreateBuffer, request, response,
                              {.replica = options.replica}));
  Buffer buffer(std::move(link), response.buffer());
  if (!options.ttl) buffer.hold_ = buffer.link_->upkeep().Hold(response.buffer());
  return buffer;
}

absl::StatusOr<Buffer> Buffer::CreateMapped(std::shared_ptr<Link> link, int64_t size,
                                            const Gpu* gpu, const BufferOptions& options) {
  const v1::Location location = gpu != nullptr ? v1::LOCATION_DEVICE : v1::LOCATION_HOST;
  ATTND_ASSIGN_OR_RETURN(Buffer buffer, Create(std::move(link), size, location, options));
  FileDescriptor file;
  ATTND_RETURN_IF_ERROR(
      buffer.link_->OpenLocal(ReplicaOf(buffer.id()), buffer.id(), &file).status());
  const size_t bytes = buffer.about_.reserved_bytes();
  ATTND_ASSIGN_OR_RETURN(buffer.mapping_,
                         gpu != nullptr ? gpu->Map(file, bytes) : MapOnHost(file, bytes));
  buffer.path_ = gpu != nullptr ? Path::kCudaIpc : Path::kSharedMemory;
  buffer.link_->NoteMapping(buffer.id(), buffer.path_);
  return buffer;
}

Buffer::Buffer(std::shared_ptr<Link> link, v1::Buffer about)
    : link_(std::move(link)),
      about_(std::move(about)),
      path_(std::min(link_->fastest(), Path::kStriped)) {}

Buffer& Buffer::operator=(Buffer&& other) noexcept {
  if (this == &other) return *this;
  Close().IgnoreError();
  link_ = std::move(other.link_);
  about_ = std::move(other.about_);
  path_ = other.path_;
  mapping_ = std::move(other.mapping_);
  hold_ = std::move(other.hold_);
  return *this;
}

Buffer::~Buffer() { Close().IgnoreError(); }

absl::Status Buffer::Write(int64_t offset, absl::Span<const std::byte> from) const {
  return MoveAll({{.offset = offset, .size = std::ssize(from), .from = from.data()}});
}

absl::Status Buffer::Read(int64_t offset, absl::Span<std::byte> to) const {
  return MoveAll({{.offset = offset, .size = std::ssize(to), .to = to.data()}});
}

absl::StatusOr<TensorView> Buffer::Put(const TensorView& tensor, int64_t offset) const {
  ATTND_RETURN_IF_ERROR(CheckBytes("The tensor", {tensor.dtype, tensor.shape, tensor.bytes}));
  ATTND_RETURN_IF_ERROR(Write(offset, tensor.bytes));
  return Tensor(tensor.dtype, tensor.shape, offset);
}

absl::StatusOr<HostTensor> Buffer::Get(const TensorView& tensor) const {
  ATTND_ASSIGN_OR_RETURN(const int64_t bytes,
                         TensorBytes("The tensor", tensor.dtype, tensor.shape));
  if (!tensor.buffer || tensor.buffer->buffer_id != id() || bytes > size()) {
    return Refuse("The tensor is not in buffer ", id(), ".");
  }
  HostTensor copy{tensor.dtype, tensor.shape, std::string(bytes, '\0')};
  ATTND_RETURN_IF_ERROR(Read(tensor.buffer->offset, AsWritableBytes(copy.bytes)));
  return copy;
}

absl::Status Buffer::Close() {
  const std::shared_ptr<Link> link = link_;
  if (link == nullptr) return absl::OkStatus();
  v1::DeleteBufferRequest request;
  request.add_buffer_ids(Release());
  v1::DeleteBufferResponse response;
  absl::Status deleted = link->main().Call(wire::kDeleteBuffer, request, response,
                                           {.replica = ReplicaOf(id()), .timeout = kCloseTimeout});
  if (absl::IsDeadlineExceeded(deleted)) link->upkeep().DeleteLater(id());
  return deleted;
}

std::string Buffer::Release() {
  if (const std::shared_ptr<Link> link = std::exchange(link_, nullptr)) {
    link->NoteMapping(id(), std::nullopt);
    link->unanswered_writes().Forget(id());
  }
  hold_ = nullptr;
  mapping_ = nullptr;
  return id();
}

absl::Status Buffer::MoveAll(absl::Span<const Move> moves,
                             const std::function<void()>& meanwhile) const {
  if (link_ == nullptr) return absl::FailedPreconditionError("The buffer is closed.");
  // All are checked first, so that a refusal has written nothing.
  for (const Move& move : moves) {
    if (move.offset < 0 || move.size > size() - move.offset) {
      return Refuse("The range takes ", move.size, " bytes at offset ", move.offset,
                    ", but buffer ", id(), " has offsets 0 to ", size(), ".");
    }
  }

  const ScopedTimeout timeout(link_->main().timeout());
  ATTND_RETURN_IF_ERROR(link_->unanswered_writes().Withdraw(id()));
  if (path_ == Path::kSharedMemory) {
    const auto copy = [this](size_t /*thread*/, const Move& chunk) {
      std::byte* mapped = data() + chunk.offset;
      std::copy_n(chunk.from != nullptr ? chunk.from : mapped, chunk.size,
                  chunk.from != nullptr ? mapped : chunk.to);
      return absl::OkStatus();
    };
    return ForEachChunk(moves, kCopyingThreads, copy, meanwhile);
  }
  const uint64_t call_id = RandomId();
  absl::Status moved =
      link_->stripes().MoveAll(id(), moves, {.call_id = call_id, .meanwhile = meanwhile});
  // Whatever one chunk's failure was, another chunk may have got no answer.
  if (!moved.ok() && moves.front().from != nullptr) link_->unanswered_writes().Add(id(), call_id);
  return moved;
}

}  // namespace attnd
