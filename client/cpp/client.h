// The C++ client of attnd.
//
//   ATTND_ASSIGN_OR_RETURN(const Client client, Client::Connect());
//   ATTND_ASSIGN_OR_RETURN(Session session, client.CreateSession(layers));
//   ATTND_ASSIGN_OR_RETURN(AttentionResult result, session.Append(0, {.q = q, .k = k, .v = v}));
//
// Tensors take the fastest path that there is to the server, and give the same bits on each.
// Operators and layers are described by their messages, in proto/attnd/v1. Errors are the server's,
// and GetErrorInfo, in common/error_info.h, reads their reason.
//
// Thread safety: any method may be called from any thread. Copies share their connections, which
// last until they, their sessions and their buffers are gone.

#ifndef ATTND_CLIENT_CPP_CLIENT_H_
#define ATTND_CLIENT_CPP_CLIENT_H_

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "attnd/v1/attention_service.pb.h"
#include "client/cpp/buffer.h"
#include "client/cpp/connection.h"
#include "client/cpp/session.h"
#include "client/cpp/timeout.h"
#include "common/error_info.h"
#include "common/file.h"
#include "common/host_tensor.h"
#include "kernels/types/inputs.h"

namespace attnd {

struct ClientOptions {
  // For the server to answer Connect.
  absl::Duration timeout = absl::Seconds(10);
  // For how long a call is made again while the server is unavailable, as it is during a restart.
  absl::Duration retry = absl::Minutes(1);
  SecurityOptions security;
  // The fastest path that the client may take. Defaults to ATTND_PATH, or else to the fastest of
  // all. With kStriped it behaves as it would on another host.
  std::optional<Path> fastest;
  // A call whose tensors take more goes through a buffer. The default depends on the path.
  std::optional<int64_t> large_bytes;
  // For each later call, with its retries. ScopedTimeout limits some calls alone.
  absl::Duration call_timeout = absl::InfiniteDuration();
};

struct ForwardOptions {
  // The outputs to return besides `out`.
  bool return_lse = false;
  bool return_state = false;
  Destinations into;
};

struct BackwardOptions {
  bool return_outputs = false;  // Every output too.
  Destinations into;
  bool return_d_bias = false;
};

struct ListOptions {
  Labels labels;  // A session must have all of them.
  // For a page: at most so many sessions, from after this id.
  std::optional<int64_t> limit;
  std::string after;
};

class Client {
 public:
  // `address` is HOST:PORT or unix:PATH. If it is empty, it is ATTND_ADDRESS, or else the server's
  // default. Unavailable unless a server answers.
  static absl::StatusOr<Client> Connect(std::string address = "", ClientOptions options = {});

  const std::string& address() const { return connection().address(); }
  // The path that the client found for large tensors in host memory. A result has its call's own.
  Path path() const { return path_; }
  absl::StatusOr<v1::GetServerInfoResponse> GetServerInfo() const;

  absl::StatusOr<AttentionResult> Forward(const v1::Operator& op, const ForwardInputs& inputs,
                                          const ForwardOptions& options = {}) const;
  // The gradient of each input that has one, but that of a bias only on request.
  absl::StatusOr<AttentionResult> Backward(const v1::Operator& op, const ForwardInputs& inputs,
                                           const BackwardInputs& backward,
                                           const BackwardOptions& options = {}) const;

  // A buffer in the memory of the server's device.
  absl::StatusOr<Buffer> CreateBuffer(int64_t size, const BufferOptions& options = {}) const;
  // A buffer that is this process's memory too, so that its tensors need no moving. If `gpu`, an
  // index as for cudaSetDevice, is the server's GPU, it is mapped there, and otherwise in host
  // memory: its path() says which. FailedPrecondition unless path() here is kSharedMemory.
  absl::StatusOr<Buffer> MapBuffer(int64_t size, std::optional<int> gpu = std::nullopt,
                                   const BufferOptions& options = {}) const;

  // With a `ttl` the session expires once it has been idle that long. Without one it lasts as long
  // as the Session does.
  absl::StatusOr<Session> CreateSession(absl::Span<const v1::LayerSpec> layers,
                                        std::optional<absl::Duration> ttl = std::nullopt,
                                        const Labels& labels = {}) const;
  // Takes over a session that was released, here or in another process. If a Session still has it,
  // assign the result to that one. Otherwise the first of the two to step a layer shuts the other
  // out of it, and the first to be destroyed deletes the session.
  absl::StatusOr<Session> ResumeSession(const std::string& id) const;
  // Streams a snapshot of a session out, or into a new session. common/file.h has a sink and a
  // source for files. These two are not retried.
  absl::Status ExportSession(const std::string& id, ByteSink sink) const;
  absl::StatusOr<Session> ImportSession(ByteSource source) const;
  // For steps that pack several sessions.
  StepStream OpenStream() const { return StepStream(router_); }

  absl::StatusOr<v1::Session> GetSession(const std::string& id) const;
  // In the order of their ids.
  absl::StatusOr<std::vector<v1::Session>> ListSessions(const ListOptions& options = {}) const;
  // All or none.
  absl::Status DeleteSessions(absl::Span<const std::string> ids) const;

 private:
  Client(std::shared_ptr<Router> router, Path path);

  const Connection& connection() const;

  std::shared_ptr<Router> router_;
  Path path_;
};

}  // namespace attnd

#endif  // ATTND_CLIENT_CPP_CLIENT_H_
