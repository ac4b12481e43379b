#include "proto/wire/transport.h"

#include <algorithm>

#include "absl/base/call_once.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "common/file.h"
#include "grpc/grpc.h"
#include "kernels/check/refuse.h"

namespace attnd::wire {

bool IsToken(absl::string_view text) { return std::ranges::all_of(text, absl::ascii_isgraph); }

absl::StatusOr<std::string> ReadPem(const std::string& path) {
  if (path.empty()) return "";
  absl::StatusOr<std::string> text = ReadFile(path);
  if (!text.ok() || absl::StrContains(*text, "-----BEGIN ")) return text;
  return Refuse(path, " is not a PEM file, which has a line that starts with -----BEGIN.");
}

std::vector<std::pair<const char*, int>> ChannelSettings() {
  return {
      {GRPC_ARG_KEEPALIVE_TIME_MS, kKeepaliveMs},
      {GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kKeepaliveTimeoutMs},
      {GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0},
      // So that a chunk of a tensor is one frame, and needn't wait for a window.
      {GRPC_ARG_HTTP2_MAX_FRAME_SIZE, (1 << 24) - 1},
      {GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, 8 << 20},
  };
}

void KeepGrpcRunning() {
  static absl::once_flag once;
  absl::call_once(once, grpc_init);
}

}  // namespace attnd::wire
