// The C++ client of attnd.
//
//   ATTND_ASSIGN_OR_RETURN(const Client client, Client::Connect());
//   ATTND_ASSIGN_OR_RETURN(Session session, client.CreateSession(layers));
//   ATTND_ASSIGN_OR_RETURN(AttentionResult result, session.Append(0, {.q = q, .k = k, .v = v}));
//
// Operators and layers are described by their messages, in proto/attnd/v1. Errors are the server's,
// and GetErrorInfo, in common/error_info.h, reads their reason.
//
// Thread safety: any method may be called from any thread. Copies share one connection, which lasts
// until they and their sessions are gone.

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
#include "client/cpp/connection.h"
#include "client/cpp/session.h"
#include "common/host_tensor.h"
#include "kernels/inputs.h"

namespace attnd {

// The outputs that a stateless call returns besides `out`.
struct ForwardOptions {
  bool return_lse = false;
  bool return_state = false;
};

class Client {
 public:
  // `address` is HOST:PORT or unix:PATH. If it is empty, it is ATTND_ADDRESS, or else the server's
  // default. Unavailable unless a server answers within `timeout`.
  static absl::StatusOr<Client> Connect(std::string address = "",
                                        absl::Duration timeout = absl::Seconds(10));

  const std::string& address() const { return connection_->address(); }
  absl::StatusOr<v1::GetServerInfoResponse> GetServerInfo() const;

  absl::StatusOr<AttentionResult> Forward(const v1::Operator& op, const ForwardInputs& inputs,
                                          ForwardOptions options = {}) const;
  // The gradient of each input that has one, and with `return_outputs` every output too.
  absl::StatusOr<AttentionResult> Backward(const v1::Operator& op, const ForwardInputs& inputs,
                                           const BackwardInputs& backward,
                                           bool return_outputs = false) const;

  // Without a `ttl`, the session may stay idle for the server's default.
  absl::StatusOr<Session> CreateSession(absl::Span<const v1::LayerSpec> layers,
                                        std::optional<absl::Duration> ttl = std::nullopt) const;
  // Takes over a session that was released, here or in another process.
  absl::StatusOr<Session> ResumeSession(const std::string& id) const;
  // For steps that pack several sessions.
  StepStream OpenStream() const { return StepStream(connection_); }

  absl::StatusOr<v1::Session> GetSession(const std::string& id) const;
  absl::StatusOr<std::vector<v1::Session>> ListSessions() const;
  // All or none.
  absl::Status DeleteSessions(absl::Span<const std::string> ids) const;

 private:
  explicit Client(std::string address);

  Session Adopt(const v1::Session& session) const;

  std::shared_ptr<const Connection> connection_;
};

}  // namespace attnd

#endif  // ATTND_CLIENT_CPP_CLIENT_H_
