#ifndef ATTND_COMMON_PATH_H_
#define ATTND_COMMON_PATH_H_

#include <cstdint>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace attnd {

// How tensors travel between a client and its server, slowest first. docs/transport.md has more.
enum class Path : uint8_t {
  kInline,        // In a gRPC message.
  kStriped,       // Through a buffer, over several gRPC connections.
  kLocalSocket,   // In a message on the server's local socket.
  kSharedMemory,  // Through a buffer in host memory that both have mapped.
  kCudaIpc,       // The same in GPU memory.
};

// "inline", "striped", "local_socket", "shared_memory" or "cuda_ipc".
const char* PathName(Path path);
absl::StatusOr<Path> ParsePath(absl::string_view name);

}  // namespace attnd

#endif  // ATTND_COMMON_PATH_H_
