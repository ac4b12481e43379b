// Memory in a server that lasts from call to call. Client::CreateBuffer and MapBuffer make one.
//
//   ATTND_ASSIGN_OR_RETURN(const Buffer buffer, client.CreateBuffer(2 * q.bytes.size()));
//   ATTND_ASSIGN_OR_RETURN(const TensorView x, buffer.Put(q));
//   ATTND_ASSIGN_OR_RETURN(const AttentionResult result,
//                          client.Forward(op, {.q = x, .k = x, .v = x},
//                                         {.into = {.out = buffer.At(q.bytes.size())}}));
//   // result.out->view() is a tensor for a later call, or for buffer.Get.
//
// Thread safety: the const methods may be called from any thread. It is for the caller not to
// change bytes that a call is using.

#ifndef ATTND_CLIENT_CPP_BUFFER_H_
#define ATTND_CLIENT_CPP_BUFFER_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "attnd/v1/buffer.pb.h"
#include "common/host_tensor.h"
#include "common/path.h"
#include "kernels/types/tensor.h"

namespace attnd {

class Gpu;
class Link;
struct Move;

struct BufferOptions {
  // How long no call may name the buffer before it expires. Without one it lasts as long as the
  // Buffer does.
  std::optional<absl::Duration> ttl;
  // Behind a proxy, the replica of the sessions that will use it: ReplicaOf(session.id()). Defaults
  // to the one where this client creates sessions.
  std::string replica;
};

// Deletes its buffer when it is destroyed.
class Buffer {
 public:
  Buffer(Buffer&&) noexcept = default;
  Buffer& operator=(Buffer&& other) noexcept;
  ~Buffer();

  const std::string& id() const { return about_.id(); }
  int64_t size() const { return about_.size(); }
  // kCudaIpc or kSharedMemory if it is mapped, and else how Write and Read move many bytes.
  Path path() const { return path_; }
  // Null unless it is mapped. With kCudaIpc it is a device pointer, and the client's own work on it
  // must have finished before a call that uses it.
  std::byte* data() const { return mapping_.get(); }

  BufferRange At(int64_t offset) const { return {id(), offset}; }
  TensorView Tensor(DType dtype, Shape shape, int64_t offset = 0) const {
    return {.dtype = dtype, .shape = std::move(shape), .buffer = At(offset)};
  }

  absl::Status Write(int64_t offset, absl::Span<const std::byte> from) const;
  absl::Status Read(int64_t offset, absl::Span<std::byte> to) const;
  // The same for a tensor: into this buffer, and out of it.
  absl::StatusOr<TensorView> Put(const TensorView& tensor, int64_t offset = 0) const;
  absl::StatusOr<HostTensor> Get(const TensorView& tensor) const;

  // Deletes the buffer now, and says whether that worked.
  absl::Status Close();
  // Leaves the buffer on the server until it expires, and returns its id.
  std::string Release();

 private:
  friend class Client;
  friend class Router;

  static absl::StatusOr<Buffer> Create(std::shared_ptr<Link> link, int64_t size,
                                       v1::Location location, const BufferOptions& options);
  // In GPU memory if there is a `gpu`, which must be the server's.
  static absl::StatusOr<Buffer> CreateMapped(std::shared_ptr<Link> link, int64_t size,
                                             const Gpu* gpu, const BufferOptions& options);
  Buffer(std::shared_ptr<Link> link, v1::Buffer about);

  // Shares the moves between threads, one of which first does `meanwhile`.
  absl::Status MoveAll(absl::Span<const Move> moves,
                       const std::function<void()>& meanwhile = nullptr) const;

  std::shared_ptr<Link> link_;  // Null once closed, released or moved from.
  v1::Buffer about_;
  Path path_;
  std::shared_ptr<std::byte> mapping_;
  std::shared_ptr<const void> hold_;  // While it lives, the buffer is renewed.
};

}  // namespace attnd

#endif  // ATTND_CLIENT_CPP_BUFFER_H_
