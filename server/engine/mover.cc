#include "server/engine/mover.h"

#include <algorithm>
#include <utility>

#include "absl/memory/memory.h"
#include "common/bytes.h"
#include "kernels/status_macros.h"
#include "kernels/types/host_device.h"

namespace attnd {
namespace {

// A core copies about a quarter as fast as the GPU does, so these can fill the bus both ways.
constexpr int kBounceBuffers = 16;

// Goes through some extents, any number of bytes at a time.
class ExtentCursor {
 public:
  explicit ExtentCursor(absl::Span<const Extent> extents) : next_(extents.begin()) {}

  // Calls visit(offset, some) for each stretch of the next `bytes`.
  template <typename Visit>
  absl::Status Take(int64_t bytes, Visit visit) {
    for (int64_t done = 0; done < bytes;) {
      while (rest_.empty()) rest_ = *next_++;
      const Extent some = rest_.subspan(0, bytes - done);
      rest_.remove_prefix(some.size());
      ATTND_RETURN_IF_ERROR(visit(std::exchange(done, done + std::ssize(some)), some));
    }
    return absl::OkStatus();
  }

 private:
  const Extent* next_;
  Extent rest_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Mover>> Mover::Create(Backend& backend, int64_t piece_bytes) {
  std::vector<std::unique_ptr<BounceBuffer>> bounce_buffers;
  for (int i = 0; i < kBounceBuffers; ++i) {
    for (Piece& piece : *bounce_buffers.emplace_back(std::make_unique<BounceBuffer>())) {
      ATTND_ASSIGN_OR_RETURN(piece.pinned, backend.Allocate(MemoryKind::kPinnedHost, piece_bytes));
      ATTND_ASSIGN_OR_RETURN(piece.copied, backend.NewEvent());
    }
  }
  return absl::WrapUnique(new Mover(backend, piece_bytes, std::move(bounce_buffers)));
}

Mover::Mover(Backend& backend, int64_t piece_bytes,
             std::vector<std::unique_ptr<BounceBuffer>> bounce_buffers)
    : backend_(backend), piece_bytes_(piece_bytes), bounce_buffers_(std::move(bounce_buffers)) {}

absl::Status Mover::Upload(absl::Span<const Extent> to, const absl::Cord& from) {
  ExtentCursor cursor(to);
  if (!backend_.info().is_gpu || from.empty()) {
    return cursor.Take(std::ssize(from), [&](int64_t at, Extent some) {
      CopyBytes(from.Subcord(at, some.size()), some.data());
      return absl::OkStatus();
    });
  }
  const Lender<BounceBuffer>::Loan bounce = bounce_buffers_.Borrow();
  const int64_t pieces = CeilDiv(std::ssize(from), piece_bytes_);
  for (int64_t n = 0; n < pieces; ++n) {
    const Piece& piece = (*bounce)[n % 2];
    if (n >= 2) ATTND_RETURN_IF_ERROR(piece.copied->Wait());
    const absl::Cord bytes = from.Subcord(n * piece_bytes_, piece_bytes_);
    CopyBytes(bytes, piece.pinned.get());
    ATTND_RETURN_IF_ERROR(cursor.Take(std::ssize(bytes), [&](int64_t at, Extent some) {
      return backend_.Copy(Lane::kCopyIn, some.data(), piece.pinned.get() + at, std::ssize(some));
    }));
    ATTND_RETURN_IF_ERROR(backend_.Record(Lane::kCopyIn, *piece.copied));
  }
  return (*bounce)[(pieces - 1) % 2].copied->Wait();
}

absl::Status Mover::Download(std::byte* to, absl::Span<const Extent> from) {
  if (!backend_.info().is_gpu) {
    for (const Extent some : from) to = std::ranges::copy(some, to).out;
    return absl::OkStatus();
  }
  int64_t bytes = 0;
  for (const Extent some : from) bytes += std::ssize(some);
  ExtentCursor cursor(from);
  const Lender<BounceBuffer>::Loan bounce = bounce_buffers_.Borrow();
  const int64_t pieces = CeilDiv(bytes, piece_bytes_);
  const auto size = [&](int64_t n) { return std::min(piece_bytes_, bytes - n * piece_bytes_); };
  for (int64_t n = 0; n <= pieces; ++n) {
    if (n < pieces) {
      const Piece& piece = (*bounce)[n % 2];
      ATTND_RETURN_IF_ERROR(cursor.Take(size(n), [&](int64_t at, Extent some) {
        return backend_.Copy(Lane::kCopyOut, piece.pinned.get() + at, some.data(),
                             std::ssize(some));
      }));
      ATTND_RETURN_IF_ERROR(backend_.Record(Lane::kCopyOut, *piece.copied));
    }
    if (const int64_t last = n - 1; last >= 0) {
      const auto& [pinned, copied] = (*bounce)[last % 2];
      ATTND_RETURN_IF_ERROR(copied->Wait());
      std::copy_n(pinned.get(), size(last), to + last * piece_bytes_);
    }
  }
  return absl::OkStatus();
}

absl::Status Mover::Copy(Lane lane, std::byte* to, const std::byte* from, int64_t bytes) {
  ATTND_RETURN_IF_ERROR(backend_.Copy(lane, to, from, bytes));
  return Finish(lane);
}

absl::Status Mover::Zero(std::byte* to, int64_t bytes) {
  ATTND_RETURN_IF_ERROR(backend_.Fill(Lane::kCopyOut, to, 0, bytes));
  return Finish(Lane::kCopyOut);
}

absl::Status Mover::Finish(Lane lane) {
  const Lender<BounceBuffer>::Loan bounce = bounce_buffers_.Borrow();
  Event& done = *bounce->front().copied;
  ATTND_RETURN_IF_ERROR(backend_.Record(lane, done));
  return done.Wait();
}

}  // namespace attnd
