#include "client/cpp/buffer.h"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <thread>
#include <utility>
#include <vector>

#include "client/cpp/gpu.h"
#include "client/cpp/link.h"
#include "client/cpp/timeout.h"
#include "common/text.h"
#include "kernels/check/refuse.h"
#include "kernels/status_macros.h"
#include "proto/wire/tensor.h"
#include "proto/wire/transport.h"

namespace attnd {
namespace {

// Small enough that a video step's result is shared by every stripe, and large enough to hide a
// call.
constexpr int64_t kChunkBytes = 2 * kMiB;
constexpr size_t kCopyingThreads = 8;

// Calls work(worker, task) for each task, on that many threads with the caller's, until one fails.
absl::Status InParallel(size_t workers, size_t tasks,
                        absl::FunctionRef<absl::Status(size_t, size_t)> work) {
  std::vector<absl::Status> ends(std::max<size_t>(std::min(workers, tasks), 1));
  std::atomic<size_t> next = 0;
  const auto run = [&, time_left = ScopedTimeout::TimeLeft()](size_t worker) {
    const ScopedTimeout timeout(time_left);
    for (size_t task = next++; task < tasks; task = next++) {
      ends[worker].Update(work(worker, task));
      if (!ends[worker].ok()) next = tasks;
    }
  };
  {
    std::vector<std::jthread> threads;
    for (size_t worker = 1; worker < ends.size(); ++worker) threads.emplace_back(run, worker);
    run(0);
  }
  for (const absl::Status& end : ends) ATTND_RETURN_IF_ERROR(end);
  return absl::OkStatus();
}

absl::Status WriteChunk(const Connection& connection, const BufferRange& to,
                        absl::Span<const std::byte> from, uint64_t call_id) {
  const BorrowingScope borrowing;
  wire::Payloads payloads;
  v1::WriteBufferRequest request;
  request.set_buffer_id(to.buffer_id);
  request.set_offset(to.offset);
  request.set_call_id(call_id);
  request.set_data(payloads.Add(Borrow(from, borrowing.owner())));
  v1::WriteBufferResponse response;
  return connection.Call(wire::kWriteBuffer, request, response,
                         {.replica = ReplicaOf(to.buffer_id), .request_payloads = &payloads});
}

absl::Status ReadChunk(const Connection& connection, const BufferRange& from,
                       absl::Span<std::byte> to) {
  v1::ReadBufferRequest request;
  request.set_buffer_id(from.buffer_id);
  request.set_offset(from.offset);
  request.set_size(std::ssize(to));
  v1::ReadBufferResponse response;
  wire::Payloads payloads;
  ATTND_RETURN_IF_ERROR(
      connection.Call(wire::kReadBuffer, request, response,
                      {.replica = ReplicaOf(from.buffer_id), .reply_payloads = &payloads}));
  const absl::Cord bytes = payloads.Of(response.data());
  if (bytes.size() != to.size()) return absl::InternalError("The server read another size.");
  CopyBytes(bytes, to.data());
  return absl::OkStatus();
}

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
  std::vector<Move> chunks;
  int64_t total = 0;
  for (const auto& [offset, bytes, from, to] : moves) {
    if (offset < 0 || bytes > size() - offset) {
      return Refuse("The range takes ", bytes, " bytes at offset ", offset, ", but buffer ", id(),
                    " has offsets 0 to ", size(), ".");
    }
    for (int64_t done = 0; done < bytes; done += kChunkBytes) {
      chunks.push_back({offset + done, std::min(kChunkBytes, bytes - done),
                        from != nullptr ? from + done : nullptr,
                        from != nullptr ? nullptr : to + done});
    }
    total += bytes;
  }

  const ScopedTimeout timeout(link_->main().timeout());
  ATTND_RETURN_IF_ERROR(link_->unanswered_writes().Withdraw(id()));
  const uint64_t call_id = RandomId();
  const bool copies = path_ == Path::kSharedMemory;
  const bool stripes = !copies && total > kChunkBytes && !link_->stripes().empty();
  const size_t workers = stripes  ? link_->stripes().size()
                         : copies ? std::min<size_t>(kCopyingThreads, total / kChunkBytes)
                                  : 1;
  return InParallel(workers, chunks.size() + 1, [&](size_t worker, size_t task) {
    if (task == 0) {
      if (meanwhile) meanwhile();
      return absl::OkStatus();
    }
    const auto& [offset, bytes, from, to] = chunks[task - 1];
    if (copies) {
      std::copy_n(from != nullptr ? from : data() + offset, bytes,
                  from != nullptr ? data() + offset : to);
      return absl::OkStatus();
    }
    const Connection& connection = stripes ? link_->stripes()[worker] : link_->main();
    if (from == nullptr) return ReadChunk(connection, At(offset), absl::MakeSpan(to, bytes));
    absl::Status written = WriteChunk(connection, At(offset), absl::MakeSpan(from, bytes), call_id);
    if (MayHaveBeenTaken(written)) link_->unanswered_writes().Add(id(), call_id);
    return written;
  });
}

}  // namespace attnd
