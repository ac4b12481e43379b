// A channel to one server, and calls and streams of messages over it. Only this part of the client
// sees gRPC. Users want client.h.
//
// Thread safety: a Connection may be used from any thread, and a stream from one at a time.

#ifndef ATTND_CLIENT_CPP_CONNECTION_H_
#define ATTND_CLIENT_CPP_CONNECTION_H_

#include <memory>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "absl/synchronization/notification.h"
#include "absl/time/time.h"
#include "client/cpp/cancellation.h"
#include "client/cpp/security.h"
#include "google/protobuf/message.h"
#include "proto/wire/codec.h"

namespace grpc {
class Channel;
class ClientContext;
}  // namespace grpc

namespace attnd {

// Whether the address is on this machine, where no proxy could reach it.
bool IsLocalAddress(const std::string& address);

// The replica that a session or buffer id names, or nothing if it is not an id.
std::string ReplicaOf(const std::string& id);

// A destructor must not hang on a server that has gone. What it leaves will expire in any case.
inline constexpr absl::Duration kCloseTimeout = absl::Seconds(10);

struct CallOptions {
  std::string replica;  // For a proxy to route by. Empty if any will do.
  absl::Duration timeout = absl::InfiniteDuration();
  // As for wire::Encode and wire::Decode.
  const wire::Payloads* request_payloads = nullptr;
  wire::Payloads* reply_payloads = nullptr;
  Cancellation* cancellation = nullptr;
};

// gRPC may still be sending from the caller's memory after a call has failed. Declared before the
// payloads that borrow with its `owner`, this blocks at its end until all have been let go.
class BorrowingScope {
 public:
  BorrowingScope() : owner_(&returned_, [](absl::Notification* all) { all->Notify(); }) {}
  ~BorrowingScope() {
    owner_ = nullptr;
    returned_.WaitForNotification();
  }

  const std::shared_ptr<void>& owner() const { return owner_; }

 private:
  absl::Notification returned_;
  std::shared_ptr<void> owner_;
};

class Connection {
 public:
  // It connects when first used, and again after a failure. A call that names no replica names
  // this one. No call or MessageStream lasts beyond `timeout`, or its thread's ScopedTimeout.
  explicit Connection(std::string address, Credentials credentials = {}, std::string replica = "",
                      absl::Duration timeout = absl::InfiniteDuration());

  const std::string& address() const { return address_; }
  const Credentials& credentials() const { return credentials_; }
  absl::Duration timeout() const { return timeout_; }

  // `method` is one of the paths in proto/wire/transport.h.
  absl::Status Call(const char* method, const google::protobuf::Message& request,
                    google::protobuf::Message& response, const CallOptions& options = {}) const;

 private:
  friend class ExchangeStream;
  friend class MessageStream;

  void AddMetadata(grpc::ClientContext& context, const std::string& replica) const;
  void Configure(grpc::ClientContext& context, const CallOptions& options) const;

  const std::string address_;
  const Credentials credentials_;
  const std::string replica_;
  const absl::Duration timeout_;
  const std::shared_ptr<grpc::Channel> channel_;
};

// A stream of messages, in either direction or both.
class MessageStream {
 public:
  MessageStream(const Connection& connection, const char* method, const std::string& replica = "");
  ~MessageStream();

  // After an error from any of these, the stream is of no further use.
  absl::StatusOr<absl::Cord> Exchange(const absl::Cord& request);
  absl::Status Write(const absl::Cord& request);
  void EndWriting();
  // Nothing once the server has ended the stream with no error.
  absl::StatusOr<std::optional<absl::Cord>> Read();

 private:
  struct State;

  absl::Status Finish();

  const std::unique_ptr<State> state_;
};

// A stream on which each request gets one reply. The stream has no deadline, but each wait does.
class ExchangeStream {
 public:
  ExchangeStream(const Connection& connection, const char* method, const std::string& replica);
  // Cancels the stream, and doesn't wait for the server.
  ~ExchangeStream();

  // Whether the server has ended the stream since its last reply.
  bool HasEnded();
  // Doesn't block. The last request must have had its reply.
  void Send(const absl::Cord& request);
  // Nothing if there is no reply yet after `patience`. After an error the stream is of no further
  // use. With `lingers`, the wait begins with wire::Linger.
  std::optional<absl::StatusOr<absl::Cord>> Receive(absl::Duration patience, bool lingers);
  // Makes Receive fail. Any thread may call this.
  void Cancel();

 private:
  struct State;

  std::unique_ptr<State> state_;
};

}  // namespace attnd

#endif  // ATTND_CLIENT_CPP_CONNECTION_H_
