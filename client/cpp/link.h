// Every way that a client has of reaching an address: its gRPC connections, and the local socket of
// each replica that turns out to be on this host.
//
// Thread safety: any method may be called from any thread.

#ifndef ATTND_CLIENT_CPP_LINK_H_
#define ATTND_CLIENT_CPP_LINK_H_

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "absl/base/thread_annotations.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "attnd/v1/attention_service.pb.h"
#include "client/cpp/connection.h"
#include "client/cpp/stripes.h"
#include "client/cpp/unanswered_writes.h"
#include "client/cpp/upkeep.h"
#include "common/path.h"
#include "kernels/types/file_descriptor.h"
#include "proto/wire/local_channel.h"

namespace attnd {

// What a client knows of one replica.
struct Peer {
  v1::GetServerInfoResponse info;
  std::optional<wire::LocalAddress> local;  // If it is there, and the client may use it.
};

// Whether the server may have taken a call that failed so: some try of it got no answer.
bool MayHaveBeenTaken(const absl::Status& status);

class Link {
 public:
  Link(std::string address, Credentials credentials, std::string replica, Path fastest,
       absl::Duration retry, absl::Duration call_timeout)
      : main_(std::move(address), std::move(credentials), std::move(replica), call_timeout),
        fastest_(fastest),
        retry_(retry) {}

  // The fastest path that the client may take.
  Path fastest() const { return fastest_; }
  const Connection& main() const { return main_; }
  Stripes& stripes() { return stripes_; }

  Upkeep& upkeep() { return upkeep_; }
  UnansweredWrites& unanswered_writes() { return unanswered_writes_; }

  // Makes a call again for as long as the server is unavailable, but only for the client's retry
  // time, and within its timeout.
  absl::Status Retry(absl::FunctionRef<absl::Status()> call) const;
  // The same for a call on the main connection.
  absl::Status Call(const char* method, const google::protobuf::Message& request,
                    google::protobuf::Message& response, const CallOptions& options = {}) const {
    return Retry([&] { return main_.Call(method, request, response, options); });
  }

  // Behind a proxy, a call's sessions and buffers must be on one replica. So a client has a home,
  // the one that first greeted it. This makes a call there, with or without retries, and moves to
  // another replica if the home is gone.
  absl::Status CallHome(const char* method, const google::protobuf::Message& request,
                        google::protobuf::Message& response, bool retry = true);

  // Greets the replica if it is new. An empty name is for whichever answers.
  absl::StatusOr<std::shared_ptr<const Peer>> PeerOf(
      const std::string& replica, absl::Duration timeout = absl::InfiniteDuration());
  // For when a server may have restarted or gone.
  void ForgetPeers();

  // A connection to the replica's local socket that is ready for steps, or else, with a buffer's
  // id, one that has given its `file`. FailedPrecondition if the client has no way to that socket.
  absl::StatusOr<wire::LocalChannel> OpenLocal(const std::string& replica,
                                               const std::string& buffer_id = "",
                                               FileDescriptor* file = nullptr);

  // How the client has mapped each of its buffers, if it has.
  void NoteMapping(const std::string& buffer_id, std::optional<Path> path);
  std::optional<Path> MappingOf(const std::string& buffer_id);

 private:
  std::string home();
  std::optional<wire::LocalAddress> FindLocalSocket(const v1::LocalSocket& socket) const;

  const Connection main_;
  const Path fastest_;
  const absl::Duration retry_;
  Stripes stripes_{main_, fastest_ >= Path::kStriped};
  Upkeep upkeep_{main_};
  UnansweredWrites unanswered_writes_{main_};

  absl::Mutex mutex_;
  std::string home_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, std::shared_ptr<const Peer>> peers_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, Path> mappings_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace attnd

#endif  // ATTND_CLIENT_CPP_LINK_H_
