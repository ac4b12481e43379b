// A channel to one server, and calls and streams of messages over it. Only this part of the client
// sees gRPC. Users want client.h.
//
// Thread safety: a Connection may be used from any thread, and a MessageStream from one at a time.

#ifndef ATTND_CLIENT_CPP_CONNECTION_H_
#define ATTND_CLIENT_CPP_CONNECTION_H_

#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "google/protobuf/message.h"

namespace grpc {
class Channel;
}  // namespace grpc

namespace attnd {

// Whether the address is on this machine, where no proxy could reach it.
bool IsLocalAddress(const std::string& address);

struct CallOptions {
  std::string replica;  // For a proxy to route by. Empty if any will do.
  absl::Duration timeout = absl::InfiniteDuration();
};

class Connection {
 public:
  // It connects when first used, and again after a failure.
  explicit Connection(std::string address);

  const std::string& address() const { return address_; }

  // `method` is one of the paths in proto/wire/transport.h.
  absl::Status Call(const char* method, const google::protobuf::Message& request,
                    google::protobuf::Message& response, const CallOptions& options = {}) const;

 private:
  friend class MessageStream;

  const std::string address_;
  const std::shared_ptr<grpc::Channel> channel_;
};

// A bidirectional stream on which each request has one response.
class MessageStream {
 public:
  MessageStream(const Connection& connection, const char* method, const CallOptions& options);
  ~MessageStream();

  // After an error the stream is of no further use.
  absl::Status Exchange(const google::protobuf::Message& request,
                        google::protobuf::Message& response);

 private:
  struct State;

  const std::unique_ptr<State> state_;
};

}  // namespace attnd

#endif  // ATTND_CLIENT_CPP_CONNECTION_H_
