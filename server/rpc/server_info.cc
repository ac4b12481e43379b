// The handler of GetServerInfo.

#include <algorithm>
#include <vector>

#include "common/version.h"
#include "proto/wire/tensor.h"
#include "proto/wire/transport.h"
#include "server/rpc/handlers.h"

namespace attnd::rpc {
namespace {

v1::Owner OwnerIn(const Account& account) {
  const auto& [name, quota, is_admin] = account.owner;
  v1::Owner owner;
  owner.set_name(name);
  owner.set_admin(is_admin);
  owner.set_sessions(account.sessions);
  owner.set_bytes(account.bytes);
  if (quota.sessions) owner.set_max_sessions(*quota.sessions);
  if (quota.bytes) owner.set_max_bytes(*quota.bytes);
  if (quota.ttl < absl::InfiniteDuration()) wire::PutDuration(quota.ttl, *owner.mutable_max_ttl());
  return owner;
}

v1::Load LoadOf(const Host& host) {
  const Metrics::Totals totals = host.metrics.Sum();
  const TierTraffic& traffic = host.engine.traffic();
  v1::Load load;
  load.set_seconds(absl::ToDoubleSeconds(totals.time));
  load.set_calls(totals.calls);
  *load.mutable_times() = wire::ToProto(totals.times);
  load.set_paging_seconds(host.engine.paging_seconds());
  load.set_launches(totals.launches);
  load.set_refusals(totals.refusals);
  load.set_host_written_bytes(traffic.to_host_bytes);
  load.set_host_read_bytes(traffic.from_host_bytes);
  load.set_disk_written_bytes(traffic.to_disk_bytes);
  load.set_disk_read_bytes(traffic.from_disk_bytes);
  load.set_waiting_requests(host.engine.waiting_calls());
  load.set_in_flight_bytes(host.engine.bytes_in_flight());
  if (const Storage* storage = host.engine.sessions().storage(); storage != nullptr) {
    load.set_checkpoint_lag_seconds(absl::ToDoubleSeconds(storage->Usage().oldest_change));
  }
  return load;
}

}  // namespace

absl::StatusOr<v1::GetServerInfoResponse> Handle(const v1::GetServerInfoRequest& /*request*/,
                                                 Call& call) {
  Engine& engine = call.host.engine;
  SessionStore& sessions = engine.sessions();
  const StoreUsage usage = sessions.Usage();
  v1::GetServerInfoResponse info;
  info.set_version(Version());
  info.set_replica(sessions.options().replica);
  info.set_device(engine.device().device);
  info.set_device_name(engine.device().name);
  info.set_code_path(engine.device().code_path);
  info.set_pool_bytes(usage.pool_bytes);
  info.set_pool_free_bytes(usage.pool_free_bytes);
  info.set_host_cache_bytes(usage.host_cache_bytes);
  info.set_host_cache_used_bytes(usage.host_cache_used_bytes);
  info.set_state_bytes(usage.state_bytes);
  info.set_state_used_bytes(usage.state_used_bytes);
  info.set_sessions(usage.sessions);
  info.set_prefixes(usage.prefixes);
  info.set_prefix_used_bytes(usage.prefix_used_bytes);
  const BufferUsage buffers = engine.buffers().Usage();
  info.set_buffers(buffers.buffers);
  info.set_device_buffer_bytes(buffers.device_bytes);
  info.set_host_buffer_bytes(buffers.host_bytes);
  info.set_gpu_uuid(engine.device().uuid);
  if (call.host.local_socket) {
    *info.mutable_local_socket() = *call.host.local_socket;
    info.mutable_local_socket()->set_key(call.caller.local_key);
  }
  std::vector<Account> accounts = sessions.Accounts(call.caller.visible_owner());
  std::ranges::sort(accounts, {}, [](const Account& one) { return one.owner.name; });
  for (const Account& account : accounts) *info.add_owners() = OwnerIn(account);
  *info.mutable_load() = LoadOf(call.host);

  v1::Limits& limits = *info.mutable_limits();
  limits.set_max_message_bytes(wire::kMaxMessageBytes);
  limits.set_max_call_bytes(engine.memory().max_call_bytes);
  limits.set_max_bytes_in_flight(engine.memory().max_bytes_in_flight);
  limits.set_max_tokens(kMaxTokens);
  limits.set_max_heads(kMaxHeads);
  limits.set_max_dim(kMaxDim);
  limits.set_max_recurrent_dim(kMaxScanDim);
  limits.set_max_layers(kMaxLayers);
  limits.set_max_sessions(sessions.options().max_sessions);
  limits.set_max_session_host_bytes(sessions.options().max_host_bytes);
  limits.set_max_client_state_bytes(kMaxClientStateBytes);
  limits.set_max_forks(kMaxForks);
  limits.set_max_call_work(engine.max_call_work());
  limits.set_max_buffers(engine.buffers().options().max_buffers);
  limits.set_max_device_buffer_bytes(engine.memory().device_buffer_bytes);
  limits.set_max_host_buffer_bytes(engine.memory().host_buffer_bytes);
  return info;
}

}  // namespace attnd::rpc
