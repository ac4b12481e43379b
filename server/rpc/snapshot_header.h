// The JSON at the start of a snapshot, which docs/snapshots.md describes.

#ifndef ATTND_SERVER_RPC_SNAPSHOT_HEADER_H_
#define ATTND_SERVER_RPC_SNAPSHOT_HEADER_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "common/error_info.h"
#include "server/state/session.h"

namespace attnd::rpc {

inline constexpr int64_t kChecksumBytes = 16;

// Where a part of a saved fork lies. A part is what one tensor has of one page.
struct PartPlace {
  bool is_own() const { return file == 0; }

  int64_t file = 0;  // The number of a page file of the same save, or zero for the fork's own file.
  int64_t offset = 0;
  int64_t checksum = 0;
};

// It decides every size and offset in the file.
struct SnapshotHeader {
  // One for each page that the layers hold, if there is a `save`.
  int64_t PageMarkCount() const;
  // One for each part, in a fork's file.
  int64_t PartPlaceCount() const;

  std::vector<LayerInfo> layers;  // They have versions only with a `save`.
  absl::Duration ttl;
  int64_t client_state_bytes = 0;
  std::string save;  // The same in all the snapshots that one shutdown writes. Empty in an export.
  bool renewable = true;
  // Only in the file of a fork, which has no more of the layers' tensors than these bytes.
  std::optional<int64_t> own_bytes;
  Labels labels;
};

// The start of a file that has no `save`: the JSON, after its length.
absl::StatusOr<std::string> EncodeSnapshotHeader(const SnapshotHeader& header);
// Its layers have been checked, and its table of tensors is the one that they call for.
absl::StatusOr<SnapshotHeader> ParseSnapshotHeader(const std::string& json);

template <typename... Pieces>
absl::Status BadSnapshot(const Pieces&... pieces) {
  return WithErrorInfo(
      absl::InvalidArgumentError(absl::StrCat("The snapshot cannot be loaded: ", pieces...)),
      {.reason = "BAD_SNAPSHOT"});
}

inline absl::Status NotSafetensors() {
  return BadSnapshot("it doesn't begin as a safetensors file does.");
}

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_SNAPSHOT_HEADER_H_
