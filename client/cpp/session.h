// A session on a server, and the steps that can be taken in it. Client::CreateSession makes one.
//
// A Session follows each layer's length and version, and so fills in its requests itself. A call
// that failed leaves them as they were. Even if the server did take that step, as it may have when
// the connection broke, making the same call again is harmless: it replaces the step. Until then, a
// call that would build on its tokens or its sink_k fails with IN_DOUBT. Once another Session has
// changed a layer, this one's calls on it fail with WRONG_VERSION.
//
// Thread safety: threads may fork a Session at once. Any other call that overlaps one on the same
// Session fails with LAYER_BUSY. A StepStream is for one thread at a time.

#ifndef ATTND_CLIENT_CPP_SESSION_H_
#define ATTND_CLIENT_CPP_SESSION_H_

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "attnd/v1/attention_service.pb.h"
#include "client/cpp/connection.h"
#include "common/host_tensor.h"
#include "kernels/types/tensor.h"
#include "proto/wire/local_channel.h"

namespace attnd {

class Session;
struct Peer;
class Router;

// As `Session.labels` in session.proto.
using Labels = std::map<std::string, std::string>;

// As in `StepRequest`: without q a step only stores, and without k and v it only attends. A
// latent layer takes no v.
struct StepInputs {
  std::optional<TensorView> q;
  std::optional<TensorView> k;
  std::optional<TensorView> v;
  std::optional<TensorView> g;
  std::optional<TensorView> beta;
  std::optional<TensorView> initial_state;
  std::optional<TensorView> sink_k;
  std::optional<TensorView> bias;
  std::optional<TensorView> alibi_slopes;
  std::optional<v1::Operator> op;
  bool return_lse = false;
  bool return_state = false;
  Destinations into;
};

enum class Placement : uint8_t { kAppend, kReplace };

// One session's part in a step that packs several.
struct SessionStep {
  Session* session = nullptr;
  int64_t tokens = 0;
  Placement placement = Placement::kAppend;
};

// One session's part in a truncation of several.
struct SessionTruncation {
  Session* session = nullptr;
  int64_t length = 0;
  std::vector<int32_t> layers;  // Empty for all.
};

// Sends steps over one stream, which costs less than a call for each. That is the server's
// local socket if it can be reached. It is opened when first used, and again after a failure.
class StepStream {
 public:
  // Changes all the sessions or none. They must be on one replica.
  absl::StatusOr<AttentionResult> Step(int32_t layer, absl::Span<const SessionStep> parts,
                                       const StepInputs& inputs);

 private:
  friend class Client;
  friend class Session;

  explicit StepStream(std::shared_ptr<Router> router);

  absl::StatusOr<AttentionResult> Send(const std::string& replica,
                                       const v1::StreamStepsRequest& request,
                                       const wire::Payloads& payloads);
  bool TakesLocalSocket(const absl::Cord& request) const;
  // Sets `path` to what carried the request.
  absl::StatusOr<absl::Cord> Exchange(const absl::Cord& request, Path& path);
  void Disconnect();

  std::shared_ptr<Router> router_;
  std::optional<std::string> replica_;  // Once the local socket has been tried.
  std::optional<wire::LocalChannel> local_;
  std::shared_ptr<const Peer> peer_;  // If there is `replica_`.
  std::unique_ptr<ExchangeStream> stream_;
};

// Deletes its session when it is destroyed, or assigned another.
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

  // A copy, which shares this session's memory until either writes to it.
  absl::StatusOr<Session> Fork() const;
  // Takes these layers, or all of them, back to this length.
  absl::Status Truncate(int64_t length, std::vector<int32_t> layers = {});
  // These two take several sessions of one client and replica, and change all or none. A session is
  // forked as often as it is named. Each fork has its original's labels, with `labels` set over
  // them, where an empty value removes one.
  static absl::StatusOr<std::vector<Session>> Fork(absl::Span<const Session* const> sessions,
                                                   const Labels& labels = {});
  static absl::Status Truncate(absl::Span<const SessionTruncation> truncations);

  // Bytes that go with the session into its forks and snapshots. Client::GetSession has them. If a
  // crash loses them, calls fail with CLIENT_STATE_LOST until they are set again.
  absl::Status SetClientState(std::string bytes) const;
  // Returns once the session, as it is now, would survive a crash. It needs a state folder.
  absl::Status Sync() const;

  // Deletes the session now, and says whether that worked.
  absl::Status Close();
  // Leaves the session on the server until it expires, and returns its id.
  std::string Release();

 private:
  friend class Client;
  friend class StepStream;

  struct Progress {
    v1::LayerSpec spec;
    int64_t length = 0;
    int64_t previous_start = 0;
    uint64_t version = 0;
    std::optional<int64_t> doubt;  // Where a change that got no answer began.
    bool sinks_in_doubt = false;   // A step with sink_k got no answer.

    // These fail if a call that keeps so many tokens, or all, would keep some that are in doubt, or
    // sinks that are.
    absl::Status CheckTokens(std::optional<int64_t> kept = std::nullopt) const;
    absl::Status CheckSinks(std::optional<int64_t> kept = std::nullopt) const;
  };

  // A call's use of some sessions, for as long as it lives.
  class Claims;

  Session(std::shared_ptr<Router> router, const v1::Session& session);

  static absl::Status CheckOpen(const Session* session);
  // A forked process is another writer.
  uint64_t Writer() const;
  // Zero for a layer that is in doubt.
  void PutVersions(v1::Versions& versions) const;
  // As Close, but it doesn't wait for a server that is away.
  void Abandon();
  absl::Status CheckLayer(int32_t layer) const;
  // The layers that a truncation names, in its order.
  std::vector<Progress*> Named(absl::Span<const int32_t> layers);
  // A call to this session's replica.
  absl::Status Call(const char* method, const google::protobuf::Message& request,
                    google::protobuf::Message& response) const;

  std::string id_;
  std::vector<Progress> layers_;
  uint64_t serial_ = 0;  // The last that was sent, in any layer.
  uint64_t writer_ = 0;
  mutable std::atomic<uint64_t> client_state_serial_ = 0;  // The highest that it has seen.
  mutable std::atomic<int> users_ = 0;  // The calls that read it, or -1 for one that changes it.
  std::shared_ptr<const void> hold_;    // While it lives, the session is renewed.
  StepStream stream_;
};

}  // namespace attnd

#endif  // ATTND_CLIENT_CPP_SESSION_H_
