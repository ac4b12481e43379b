#include "client/cpp/link.h"

#include <algorithm>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "client/cpp/timeout.h"
#include "common/error_info.h"
#include "common/text.h"
#include "kernels/status_macros.h"
#include "proto/wire/status.h"
#include "proto/wire/transport.h"

namespace attnd {
namespace {

constexpr absl::Duration kLocalGreetingTime = absl::Seconds(10);
constexpr absl::Duration kFirstPause = absl::Milliseconds(10);
constexpr absl::Duration kLongestPause = absl::Milliseconds(500);
// On the error of a call whose earlier try got no answer.
constexpr absl::string_view kRetriedKey = "attnd/retried";

bool IsWrongReplica(const absl::Status& status) {
  return GetErrorInfo(status).reason == "WRONG_REPLICA";
}

absl::Duration LocalGreetingTime() {
  return std::min(kLocalGreetingTime, ScopedTimeout::TimeLeft());
}

absl::StatusOr<wire::LocalChannel> Greet(const Peer& peer, const std::string& buffer_id,
                                         FileDescriptor* file) {
  if (!peer.local) {
    return absl::FailedPreconditionError(
        "The server's local socket is out of reach: it is on another host or has none, or this "
        "client's fastest path rules it out.");
  }
  ATTND_ASSIGN_OR_RETURN(wire::LocalChannel channel,
                         wire::LocalChannel::Connect(*peer.local, LocalGreetingTime()));
  v1::LocalRequest request;
  request.set_key(peer.info.local_socket().key());
  request.set_buffer_id(buffer_id);
  ATTND_RETURN_IF_ERROR(channel.Send(absl::Cord(request.SerializeAsString())));
  ATTND_ASSIGN_OR_RETURN(const absl::Cord reply, channel.Receive(64 * kKiB, file));
  v1::StreamStepsResponse response;
  ATTND_RETURN_IF_ERROR(wire::Decode(reply, response));
  if (response.has_refusal()) return wire::FromRefusal(response.refusal());
  channel.SetTimeout(absl::InfiniteDuration());
  return channel;
}

}  // namespace

bool MayHaveBeenTaken(const absl::Status& status) {
  return absl::IsUnavailable(status) || absl::IsDeadlineExceeded(status) ||
         status.GetPayload(kRetriedKey).has_value();
}

absl::Status Link::Retry(absl::FunctionRef<absl::Status()> call) const {
  const ScopedTimeout timeout(main_.timeout());
  std::optional<absl::Time> end;
  for (absl::Duration pause = kFirstPause;; pause = std::min(2 * pause, kLongestPause)) {
    absl::Status status = call();
    // Waiting won't turn another replica into the right one.
    if (!absl::IsUnavailable(status) || IsWrongReplica(status)) {
      if (end) status.SetPayload(kRetriedKey, absl::Cord());
      return status;
    }
    if (!end) end = absl::Now() + std::min(retry_, ScopedTimeout::TimeLeft());
    if (absl::Now() + pause > *end) return status;
    absl::SleepFor(pause);
  }
}

absl::Status Link::CallHome(const char* method, const google::protobuf::Message& request,
                            google::protobuf::Message& response, bool retry) {
  const ScopedTimeout timeout(main_.timeout());
  const auto call = [&](const CallOptions& options) {
    return retry ? Call(method, request, response, options)
                 : main_.Call(method, request, response, options);
  };
  const std::string old_home = home();
  absl::Status status = call({.replica = old_home});
  if (!IsWrongReplica(status) && !(retry && absl::IsUnavailable(status))) return status;

  ForgetPeers();
  if (const auto other = PeerOf(""); other.ok()) {
    const absl::MutexLock lock(&mutex_);
    if (home_ == old_home) home_ = (*other)->info.replica();
  }
  return home() == old_home ? status : call({.replica = home()});
}

std::string Link::home() {
  const absl::MutexLock lock(&mutex_);
  return home_;
}

absl::StatusOr<std::shared_ptr<const Peer>> Link::PeerOf(const std::string& replica,
                                                         absl::Duration timeout) {
  {
    const absl::MutexLock lock(&mutex_);
    if (const auto known = peers_.find(replica); known != peers_.end()) return known->second;
  }
  const auto peer = std::make_shared<Peer>();
  ATTND_RETURN_IF_ERROR(main_.Call(wire::kGetServerInfo, v1::GetServerInfoRequest(), peer->info,
                                   {.replica = replica, .timeout = timeout}));
  peer->local = FindLocalSocket(peer->info.local_socket());
  const absl::MutexLock lock(&mutex_);
  if (home_.empty()) home_ = peer->info.replica();
  return peers_[replica] = peers_[peer->info.replica()] = peer;
}

void Link::ForgetPeers() {
  const absl::MutexLock lock(&mutex_);
  peers_.clear();
}

absl::StatusOr<wire::LocalChannel> Link::OpenLocal(const std::string& replica,
                                                   const std::string& buffer_id,
                                                   FileDescriptor* file) {
  const ScopedTimeout timeout(main_.timeout());
  ATTND_ASSIGN_OR_RETURN(std::shared_ptr<const Peer> peer, PeerOf(replica));
  absl::StatusOr<wire::LocalChannel> channel = Greet(*peer, buffer_id, file);
  if (!absl::IsUnavailable(channel.status())) return channel;
  // A server that has restarted has another socket and key.
  ForgetPeers();
  ATTND_ASSIGN_OR_RETURN(peer, PeerOf(replica));
  return Greet(*peer, buffer_id, file);
}

void Link::NoteMapping(const std::string& buffer_id, std::optional<Path> path) {
  const absl::MutexLock lock(&mutex_);
  if (path) {
    mappings_[buffer_id] = *path;
  } else {
    mappings_.erase(buffer_id);
  }
}

std::optional<Path> Link::MappingOf(const std::string& buffer_id) {
  const absl::MutexLock lock(&mutex_);
  const auto found = mappings_.find(buffer_id);
  return found != mappings_.end() ? std::optional(found->second) : std::nullopt;
}

// A server can't send the client to any other program's socket.
std::optional<wire::LocalAddress> Link::FindLocalSocket(const v1::LocalSocket& socket) const {
  if (fastest_ < Path::kLocalSocket || !absl::StartsWith(socket.name(), wire::kLocalNamePrefix)) {
    return std::nullopt;
  }
  std::optional<wire::LocalAddress> beside;
  if (absl::string_view path = main_.address(); absl::ConsumePrefix(&path, "unix:")) {
    beside = wire::LocalAddress::Beside(std::string(path));
  }
  for (auto address : {beside, wire::LocalAddress::Abstract(socket.name())}) {
    if (!address) continue;
    const auto channel = wire::LocalChannel::Connect(*address, kLocalGreetingTime);
    if (!channel.ok()) continue;
    address->user = channel->PeerUser();
    return address;
  }
  return std::nullopt;
}

}  // namespace attnd
