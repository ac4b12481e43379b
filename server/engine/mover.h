// Copies to and from the device on the caller's thread, beside whatever the device is computing.
//
// Ordinary host memory crosses through a bounce buffer: two pieces of pinned memory, of which the
// caller fills or empties one while the GPU copies the other. So a tensor of any size takes one
// copy on the host, and pins no memory of its own.
//
// Thread safety: any method may be called from any thread. Each blocks until its bytes have
// arrived, and fails only if the device does.

#ifndef ATTND_SERVER_ENGINE_MOVER_H_
#define ATTND_SERVER_ENGINE_MOVER_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "absl/types/span.h"
#include "kernels/backend.h"
#include "server/engine/lender.h"

namespace attnd {

// Some device memory. Several in a row stand for their bytes, back to back.
using Extent = absl::Span<std::byte>;

class Mover {
 public:
  // Each bounce buffer's pieces take at most `piece_bytes`.
  static absl::StatusOr<std::unique_ptr<Mover>> Create(Backend& backend, int64_t piece_bytes);

  absl::Status Upload(absl::Span<const Extent> to, const absl::Cord& from);
  absl::Status Download(std::byte* to, absl::Span<const Extent> from);
  // These two are for device or pinned memory.
  absl::Status Copy(Lane lane, std::byte* to, const std::byte* from, int64_t bytes);
  absl::Status Zero(std::byte* to, int64_t bytes);

 private:
  struct Piece {
    Memory pinned;
    std::unique_ptr<Event> copied;
  };
  using BounceBuffer = std::array<Piece, 2>;

  Mover(Backend& backend, int64_t piece_bytes,
        std::vector<std::unique_ptr<BounceBuffer>> bounce_buffers);

  absl::Status Finish(Lane lane);

  Backend& backend_;
  const int64_t piece_bytes_;
  Lender<BounceBuffer> bounce_buffers_;
};

}  // namespace attnd

#endif  // ATTND_SERVER_ENGINE_MOVER_H_
