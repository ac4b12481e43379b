// A session's keys, values and states as named tensors, which are the same on every backend.
// docs/snapshots.md lists them.

#ifndef ATTND_SERVER_ENGINE_SESSION_TENSORS_H_
#define ATTND_SERVER_ENGINE_SESSION_TENSORS_H_

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "common/file.h"
#include "kernels/types/tensor.h"
#include "server/engine/pager.h"
#include "server/state/page_marks.h"
#include "server/state/session.h"

namespace attnd {

// The same part of each of some pages, back to back.
struct SessionTensor {
  std::string name;
  const char* dtype = nullptr;  // As safetensors names it.
  Shape shape;
  size_t layer = 0;
  size_t first_page = 0;  // Among those that the layer holds.
  size_t pages = 0;
  int64_t offset = 0;  // In each page.
  int64_t part_bytes = 0;

  // The parts from `first_padded` on are rows, of which only the first `used_bytes` were ever
  // written. The rest is what another session left.
  size_t first_padded = 0;
  int64_t row_bytes = 0;
  int64_t used_bytes = 0;

  int64_t bytes() const { return static_cast<int64_t>(pages) * part_bytes; }
};

std::vector<SessionTensor> TensorsOf(const std::vector<LayerInfo>& layers);

// No kernel may be writing to the pages. What was never written comes out as zeros.
absl::Status ReadTensor(const SessionTensor& tensor, const SessionState& session, Pager& pager,
                        ByteSink sink);

// Gives exactly as many bytes as it is asked for.
using TakeBytes = absl::FunctionRef<absl::StatusOr<absl::Cord>(int64_t)>;

// No kernel may be using the pages. The bytes for those that are already `filled` are dropped.
absl::Status WriteTensor(const SessionTensor& tensor, const SessionState& session,
                         const PageSet& filled, Pager& pager, TakeBytes take);

}  // namespace attnd

#endif  // ATTND_SERVER_ENGINE_SESSION_TENSORS_H_
