// Moves bytes to and from a server's buffer in chunks, over several connections at once, since one
// connection moves only about a gigabyte a second.
//
// Thread safety: any method may be called from any thread.

#ifndef ATTND_CLIENT_CPP_STRIPES_H_
#define ATTND_CLIENT_CPP_STRIPES_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/base/call_once.h"
#include "absl/base/thread_annotations.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "absl/types/span.h"
#include "client/cpp/cancellation.h"
#include "client/cpp/connection.h"
#include "client/cpp/gpu.h"

namespace attnd {

// Some bytes to move between a buffer and the client's memory, which is `from` or else `to`.
struct Move {
  int64_t offset = 0;  // In the buffer.
  int64_t size = 0;
  const std::byte* from = nullptr;
  std::byte* to = nullptr;
  // The GPU that holds the client's memory, if one does. Its work on that memory must have ended.
  int gpu = -1;
};

// Cuts the moves into chunks, and calls move_chunk(thread, chunk) for each until one fails. That is
// on up to `most_threads` threads, among them the caller's, of which one first does `meanwhile`.
absl::Status ForEachChunk(absl::Span<const Move> moves, size_t most_threads,
                          absl::FunctionRef<absl::Status(size_t, const Move&)> move_chunk,
                          const std::function<void()>& meanwhile);

class Stripes {
 public:
  struct Options {
    uint64_t call_id = 0;  // By which WithdrawCall can stop writes that got no answer.
    // Once it has been cancelled, nothing more is written to the client's memory.
    Cancellation* cancellation = nullptr;
    std::function<void()> meanwhile;  // As for ForEachChunk.
  };

  // `main` must outlive this. It takes small moves, and all of them unless `is_parallel`.
  Stripes(const Connection& main, bool is_parallel) : main_(main), is_parallel_(is_parallel) {}

  // A chunk of GPU memory crosses through pinned memory, while other threads send their chunks.
  absl::Status MoveAll(const std::string& buffer_id, absl::Span<const Move> moves,
                       const Options& options);

 private:
  // Lends `use` a bounce buffer of a chunk's size.
  absl::Status WithBounceBuffer(int gpu, absl::FunctionRef<absl::Status(BounceBuffer&)> use);

  const Connection& main_;
  const bool is_parallel_;
  absl::once_flag connecting_;
  std::vector<Connection> connections_;

  absl::Mutex mutex_;
  std::multimap<int, std::unique_ptr<BounceBuffer>> idle_by_gpu_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace attnd

#endif  // ATTND_CLIENT_CPP_STRIPES_H_
