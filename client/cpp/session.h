// A session on a server, and the steps that can be taken in it. Client::CreateSession makes one.
//
// A Session follows each layer's length, and so picks the positions and serials itself. A call that
// failed leaves them as they were. Even if the server did take that step, as it may have when the
// connection broke, making the same call again is harmless: it replaces the step.
//
// Thread safety: one thread at a time for a Session or a StepStream, and the sessions that it
// steps.

#ifndef ATTND_CLIENT_CPP_SESSION_H_
#define ATTND_CLIENT_CPP_SESSION_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "attnd/v1/operator.pb.h"
#include "client/cpp/connection.h"
#include "common/host_tensor.h"
#include "kernels/tensor.h"

namespace attnd {

class Session;

// As in `StepRequest`: without q a step only stores, and without k and v it only attends.
struct StepInputs {
  std::optional<TensorView> q;
  std::optional<TensorView> k;
  std::optional<TensorView> v;
  std::optional<TensorView> g;
  std::optional<TensorView> beta;
  std::optional<TensorView> initial_state;
  std::optional<TensorView> sink_k;
  std::optional<v1::Operator> op;
  bool return_lse = false;
  bool return_state = false;
};

enum class Placement : uint8_t { kAppend, kReplace };

// One session's part in a step that packs several.
struct SessionStep {
  Session* session = nullptr;
  int64_t tokens = 0;
  Placement placement = Placement::kAppend;
};

// Sends steps over one stream, which costs less than a call for each. It opens the stream when
// first used, and again after a failure.
class StepStream {
 public:
  // Changes all the sessions or none. They must be on one replica.
  absl::StatusOr<AttentionResult> Step(int32_t layer, absl::Span<const SessionStep> parts,
                                       const StepInputs& inputs);

 private:
  friend class Client;
  friend class Session;

  explicit StepStream(std::shared_ptr<const Connection> connection);

  std::shared_ptr<const Connection> connection_;
  std::string replica_;
  std::unique_ptr<MessageStream> stream_;
};

// Deletes its session when it is destroyed.
class Session {
 public:
  Session(Session&& other) noexcept;
  Session& operator=(Session&& other) noexcept;
  ~Session();

  // Empty once closed or released.
  const std::string& id() const { return id_; }
  // The tokens that a layer has stored.
  int64_t length(int32_t layer) const { return layers_.at(layer).length; }

  // Adds tokens after the layer's last. With q alone, a softmax layer attends and is unchanged.
  absl::StatusOr<AttentionResult> Append(int32_t layer, const StepInputs& inputs);
  // Puts tokens, of any number, in the place of the layer's previous step.
  absl::StatusOr<AttentionResult> Replace(int32_t layer, const StepInputs& inputs);

  // Deletes the session now, and says whether that worked.
  absl::Status Close();
  // Leaves the session on the server until it expires, and returns its id.
  std::string Release();

 private:
  friend class Client;
  friend class StepStream;

  struct Progress {
    int64_t length = 0;
    int64_t previous_start = 0;
  };

  Session(std::shared_ptr<const Connection> connection, std::string id,
          std::vector<Progress> layers, uint64_t serial);

  std::string id_;
  std::vector<Progress> layers_;
  uint64_t serial_;  // The last that was sent, in any layer.
  StepStream stream_;
};

// The replica that a session id names, or nothing if it is not an id.
std::string ReplicaOf(const std::string& session_id);

}  // namespace attnd

#endif  // ATTND_CLIENT_CPP_SESSION_H_
