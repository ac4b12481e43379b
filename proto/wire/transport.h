// What the two ends of a connection must agree on.

#ifndef ATTND_PROTO_WIRE_TRANSPORT_H_
#define ATTND_PROTO_WIRE_TRANSPORT_H_

#include <cstdint>
#include <limits>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace attnd::wire {

inline constexpr char kDefaultAddress[] = "127.0.0.1:8471";

inline constexpr char kServiceName[] = "attnd.v1.AttentionService";
inline constexpr char kForward[] = "/attnd.v1.AttentionService/Forward";
inline constexpr char kBackward[] = "/attnd.v1.AttentionService/Backward";
inline constexpr char kCreateSession[] = "/attnd.v1.AttentionService/CreateSession";
inline constexpr char kGetSession[] = "/attnd.v1.AttentionService/GetSession";
inline constexpr char kListSessions[] = "/attnd.v1.AttentionService/ListSessions";
inline constexpr char kDeleteSession[] = "/attnd.v1.AttentionService/DeleteSession";
inline constexpr char kUpdateSession[] = "/attnd.v1.AttentionService/UpdateSession";
inline constexpr char kForkSession[] = "/attnd.v1.AttentionService/ForkSession";
inline constexpr char kSyncSession[] = "/attnd.v1.AttentionService/SyncSession";
inline constexpr char kTruncateSession[] = "/attnd.v1.AttentionService/TruncateSession";
inline constexpr char kKeepPrefix[] = "/attnd.v1.AttentionService/KeepPrefix";
inline constexpr char kFindPrefix[] = "/attnd.v1.AttentionService/FindPrefix";
inline constexpr char kForgetPrefixes[] = "/attnd.v1.AttentionService/ForgetPrefixes";
inline constexpr char kExportSession[] = "/attnd.v1.AttentionService/ExportSession";
inline constexpr char kImportSession[] = "/attnd.v1.AttentionService/ImportSession";
inline constexpr char kStep[] = "/attnd.v1.AttentionService/Step";
inline constexpr char kStreamSteps[] = "/attnd.v1.AttentionService/StreamSteps";
inline constexpr char kCreateBuffer[] = "/attnd.v1.AttentionService/CreateBuffer";
inline constexpr char kWriteBuffer[] = "/attnd.v1.AttentionService/WriteBuffer";
inline constexpr char kReadBuffer[] = "/attnd.v1.AttentionService/ReadBuffer";
inline constexpr char kDeleteBuffer[] = "/attnd.v1.AttentionService/DeleteBuffer";
inline constexpr char kWithdrawCall[] = "/attnd.v1.AttentionService/WithdrawCall";
inline constexpr char kRenew[] = "/attnd.v1.AttentionService/Renew";
inline constexpr char kGetServerInfo[] = "/attnd.v1.AttentionService/GetServerInfo";

// The metadata by which a proxy routes a call to the server that holds its sessions and buffers.
inline constexpr char kReplicaMetadata[] = "attnd-replica";

// The metadata that holds a token, and what comes before the token.
inline constexpr char kAuthorizationMetadata[] = "authorization";
inline constexpr char kBearer[] = "Bearer ";

// Whether it can travel so.
bool IsToken(absl::string_view text);
// A file of TLS's keys or certificates. Empty for an empty path.
absl::StatusOr<std::string> ReadPem(const std::string& path);

// Protobuf's own limit.
inline constexpr int32_t kMaxMessageBytes = std::numeric_limits<int32_t>::max();
// The most that the tensors of one message may take, which leaves room for the rest of it.
inline constexpr int64_t kMaxPayloadBytes = kMaxMessageBytes - 4096;

// A snapshot travels in messages of at most this, which any stub takes with no setting.
inline constexpr int64_t kSnapshotChunkBytes = 2 << 20;

// Each end pings a quiet connection this often, which keeps proxies from closing it, and gives it
// up if no answer comes in time.
inline constexpr int kKeepaliveMs = 30'000;
inline constexpr int kKeepaliveTimeoutMs = 20'000;
// gRPC hangs up on a client that pings more often than the server allows.
inline constexpr int kMinPingIntervalMs = 500;
static_assert(kMinPingIntervalMs < kKeepaliveMs, "The server must allow our own clients' pings.");

// The channel arguments that both ends set.
std::vector<std::pair<const char*, int>> ChannelSettings();

// Starts gRPC for the rest of the process. Otherwise it stops along with its last channel or
// server, and after a large message that blocks for ten seconds.
void KeepGrpcRunning();

}  // namespace attnd::wire

#endif  // ATTND_PROTO_WIRE_TRANSPORT_H_
