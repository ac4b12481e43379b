#include "server/rpc/local_listener.h"

#include <sys/socket.h>

#include <cerrno>
#include <optional>
#include <system_error>
#include <thread>
#include <utility>

#include "absl/memory/memory.h"
#include "absl/strings/str_cat.h"
#include "common/text.h"
#include "kernels/status_macros.h"
#include "server/rpc/answer.h"
#include "server/state/ids.h"

namespace attnd::rpc {
namespace {

// Larger tensors are quicker through a buffer.
constexpr int64_t kLocalMessageBytes = 8 * kMiB;
// Until it has shown the key, a connection gets little of either.
constexpr int64_t kGreetingBytes = kKiB;
constexpr absl::Duration kGreetingTime = absl::Seconds(5);
constexpr char kLocalPeer[] = "local socket";

}  // namespace

absl::StatusOr<std::unique_ptr<LocalListener>> LocalListener::Start(
    const std::vector<Address>& grpc_addresses, int max_connections, Host& host,
    UnreadReplies& unread) {
  v1::LocalSocket& described = host.local_socket.emplace();
  ATTND_ASSIGN_OR_RETURN(const std::string name, RandomToken());
  described.set_name(wire::kLocalNamePrefix + name);
  described.set_max_message_bytes(kLocalMessageBytes);

  auto listener = absl::WrapUnique(new LocalListener(max_connections, host, unread));
  ATTND_RETURN_IF_ERROR(listener->ListenByName(described.name()));
  for (const Address& address : grpc_addresses) {
    const std::optional<wire::LocalAddress> beside = wire::LocalAddress::Beside(address.path);
    if (!address.is_unix() || !beside) continue;
    Address file{.path = beside->name.sun_path};
    ATTND_RETURN_IF_ERROR(listener->acceptor_.Listen(file));
  }
  ATTND_RETURN_IF_ERROR(listener->acceptor_.Start(
      Acceptor::kFilesLeftByClients,
      [&self = *listener](FileDescriptor accepted) { self.Take(std::move(accepted)); }));
  return listener;
}

LocalListener::LocalListener(int max_connections, const Host& host, UnreadReplies& unread)
    : max_connections_(max_connections),
      host_(host),
      unread_(unread),
      count_step_(host.metrics.RequestCounter("LocalStep")),
      count_mapping_(host.metrics.RequestCounter("LocalMap")) {}

LocalListener::~LocalListener() {
  StopAccepting();
  Drain(absl::ZeroDuration());
}

void LocalListener::Drain(absl::Duration patience) {
  const absl::MutexLock lock(&mutex_);
  const auto has_none = [this] { return connections_.empty(); };
  mutex_.AwaitWithTimeout(absl::Condition(&has_none), patience);
  for (const wire::LocalChannel& channel : connections_) channel.Interrupt();
  mutex_.Await(absl::Condition(&has_none));
}

absl::Status LocalListener::ListenByName(const std::string& name) {
  const wire::LocalAddress address = *wire::LocalAddress::Abstract(name);
  FileDescriptor listening(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (bind(listening.get(), address.get(), address.size) != 0 ||
      listen(listening.get(), SOMAXCONN) != 0) {
    const std::string cause = std::generic_category().message(errno);
    return absl::FailedPreconditionError(
        absl::StrCat("Cannot open the local socket: ", cause,
                     ". With --local-socket off, clients use gRPC alone."));
  }
  acceptor_.Add(std::move(listening));
  return absl::OkStatus();
}

void LocalListener::Take(FileDescriptor accepted) {
  const absl::MutexLock lock(&mutex_);
  const auto connection = connections_.emplace(connections_.end(), std::move(accepted));
  if (std::ssize(connections_) <= max_connections_ && StartThread(connection)) return;
  const absl::Status full = absl::ResourceExhaustedError(
      "The local socket takes no more connections. Close some, use gRPC, or raise --max-calls.");
  // It isn't counted as an error, since clients go on through gRPC.
  connection->Send(EncodeRefusal(full)).IgnoreError();
  connections_.erase(connection);
}

bool LocalListener::StartThread(std::list<wire::LocalChannel>::iterator connection) {
  try {
    std::thread([this, connection] {
      std::optional<Caller> caller;
      if (const absl::Status ended = Serve(*connection, caller); !ended.ok()) {
        const Origin origin{.caller = caller ? &*caller : nullptr, .peer = kLocalPeer};
        connection->Send(RefusalOf(ended, origin, host_)).IgnoreError();
      }
      const absl::MutexLock lock(&mutex_);
      connections_.erase(connection);
    }).detach();
    return true;
  } catch (const std::system_error&) {
    return false;
  }
}

absl::Status LocalListener::Serve(wire::LocalChannel& channel,
                                  std::optional<Caller>& caller) const {
  // A client that has left can't be told anything.
  const auto unless_gone = [](const absl::Status& status) {
    return absl::IsUnavailable(status) || absl::IsDeadlineExceeded(status) ? absl::OkStatus()
                                                                           : status;
  };
  channel.SetTimeout(kGreetingTime);
  const absl::StatusOr<absl::Cord> greeting = channel.Receive(kGreetingBytes);
  if (!greeting.ok()) return unless_gone(greeting.status());
  v1::LocalRequest request;
  ATTND_RETURN_IF_ERROR(wire::Decode(*greeting, request));
  caller = host_.keyring.ByLocalKey(request.key());
  if (!caller) {
    return absl::UnavailableError("That is not this socket's key. Ask GetServerInfo for it again.");
  }
  ATTND_RETURN_IF_ERROR(CheckRequest(request, *caller, host_.replica()));

  if (!request.buffer_id().empty()) {
    count_mapping_();
    ATTND_ASSIGN_OR_RETURN(const BufferLease buffer,
                           host_.engine.buffers().Lease(request.buffer_id()));
    return unless_gone(channel.Send(absl::Cord(), &buffer.get().shared.file));
  }
  channel.SetTimeout(absl::InfiniteDuration());
  const IsAbandoned is_abandoned = [&channel] { return channel.HasHungUp(); };
  const auto cancel = [&channel] { channel.Interrupt(); };
  const Origin origin{"LocalStep", &*caller, kLocalPeer};
  for (absl::Cord reply;;) {
    const auto send = [&] { return channel.Send(std::exchange(reply, {})).ok(); };
    if (!unread_.Send(std::ssize(reply), send, cancel)) return absl::OkStatus();
    if (host_.engine.device().is_gpu) channel.Linger();
    const absl::StatusOr<absl::Cord> step = ReceiveStep(channel, is_abandoned);
    if (!step.ok()) return unless_gone(step.status());
    count_step_();
    reply = AnswerStreamedStep(*step, host_, origin, is_abandoned);
  }
}

// A large step counts as in flight while it arrives, since its client may stall half way.
absl::StatusOr<absl::Cord> LocalListener::ReceiveStep(wire::LocalChannel& channel,
                                                      const IsAbandoned& is_abandoned) const {
  Admission::Transfer arriving;
  return channel.Receive(kLocalMessageBytes, nullptr, [&](int64_t bytes) {
    if (bytes < Admission::kLeastCountedBytes) return absl::OkStatus();
    ATTND_ASSIGN_OR_RETURN(
        arriving, host_.engine.admission().AwaitTransfer(bytes, /*is_long=*/false, is_abandoned));
    return absl::OkStatus();
  });
}

}  // namespace attnd::rpc
