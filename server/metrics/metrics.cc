#include "server/metrics/metrics.h"

#include <array>
#include <memory>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/time/clock.h"
#include "common/version.h"
#include "prometheus/counter.h"
#include "prometheus/gauge.h"
#include "prometheus/histogram.h"
#include "prometheus/registry.h"
#include "prometheus/text_serializer.h"

namespace attnd {
namespace {

using Buckets = prometheus::Histogram::BucketBoundaries;

constexpr int kLastCode = static_cast<int>(absl::StatusCode::kUnauthenticated);

std::vector<prometheus::MetricFamily> StateOf(Engine& engine, int64_t started) {
  prometheus::Registry now;
  const auto gauge = [&now](const char* name, const char* help, int64_t value,
                            const prometheus::Labels& labels = {}) {
    prometheus::BuildGauge().Name(name).Help(help).Register(now).Add(labels).Set(
        static_cast<double>(value));
  };
  const auto counter = [&now](const char* name, const char* help, auto value,
                              const prometheus::Labels& labels = {}) {
    prometheus::BuildCounter().Name(name).Help(help).Register(now).Add(labels).Increment(
        static_cast<double>(value));
  };
  const DeviceInfo& device = engine.device();
  const StoreUsage usage = engine.sessions().Usage();
  gauge("attnd_build_info", "Always 1; the labels describe the server.", 1,
        {{"version", Version()}, {"device", device.device}, {"code_path", device.code_path}});
  gauge("process_start_time_seconds", "When the server started, since the Unix epoch.", started);
  gauge("attnd_pool_bytes", "The size of the pool.", usage.pool_bytes);
  gauge("attnd_pool_used_bytes", "What sessions' pages and states take of the pool.",
        usage.pool_bytes - usage.pool_free_bytes);
  gauge("attnd_sessions", "Open sessions.", usage.sessions);
  gauge("attnd_in_flight_bytes", "The tensors of the calls that wait or run, and unread replies.",
        engine.bytes_in_flight());
  gauge("attnd_waiting_requests", "Requests that wait for the device.", engine.waiting_calls());
  counter("attnd_sessions_expired_total", "Sessions deleted for being idle.",
          usage.expired_sessions);

  gauge("attnd_session_bytes", "Sessions' pages in all the tiers, each counted once.",
        usage.page_bytes);
  gauge("attnd_capacity_bytes", "The most that they may take.",
        usage.state_bytes > 0 ? usage.state_bytes : usage.pool_bytes + usage.host_cache_bytes);
  const TierTraffic& traffic = engine.traffic();
  for (const auto& [tier, limit, used, written, read] :
       {std::tuple("host", usage.host_cache_bytes, usage.host_cache_used_bytes,
                   traffic.to_host_bytes.load(), traffic.from_host_bytes.load()),
        std::tuple("disk", usage.state_bytes, usage.state_used_bytes, traffic.to_disk_bytes.load(),
                   traffic.from_disk_bytes.load())}) {
    const prometheus::Labels labels = {{"tier", tier}};
    gauge("attnd_tier_bytes", "The most that pages may take of a tier below the pool.", limit,
          labels);
    gauge("attnd_tier_used_bytes", "What pages take of it.", used, labels);
    counter("attnd_tier_written_bytes_total", "Pages written to it.", written, labels);
    counter("attnd_tier_read_bytes_total", "Pages read from it.", read, labels);
  }
  counter("attnd_paging_seconds_total", "What steps waited for a parked layer, or for room.",
          engine.paging_seconds());
  gauge("attnd_unclaimed_sessions", "Sessions kept on disk for clients that have gone silent.",
        usage.unclaimed_sessions);
  gauge("attnd_prefixes", "Kept prefixes.", usage.prefixes);
  gauge("attnd_prefix_used_bytes", "What their pages take, in any tier.", usage.prefix_used_bytes);
  counter("attnd_prefix_found_tokens_total", "Tokens that searches found in them.",
          usage.found_prefix_tokens);
  counter("attnd_damaged_reads_total", "Reads of the disk that found a damaged page.",
          traffic.damaged_reads.load());
  const Storage* storage = engine.sessions().storage();
  const StorageUsage saved = storage != nullptr ? storage->Usage() : StorageUsage();
  counter("attnd_checkpoints_total", "Checkpoints of sessions.", saved.checkpoints,
          {{"result", "committed"}});
  counter("attnd_checkpoints_total", "Checkpoints of sessions.", saved.failed_checkpoints,
          {{"result", "failed"}});
  gauge("attnd_checkpoint_lag_seconds", "The age of the oldest change that no checkpoint has.",
        absl::ToInt64Seconds(saved.oldest_change));

  const BufferUsage buffers = engine.buffers().Usage();
  gauge("attnd_buffers", "Buffers.", buffers.buffers);
  for (const auto& [location, limit, used] :
       {std::tuple("device", engine.memory().device_buffer_bytes, buffers.device_bytes),
        std::tuple("host", engine.memory().host_buffer_bytes, buffers.host_bytes)}) {
    gauge("attnd_buffer_limit_bytes", "The most that buffers may take.", limit,
          {{"location", location}});
    gauge("attnd_buffer_used_bytes", "What buffers take.", used, {{"location", location}});
  }
  counter("attnd_buffers_expired_total", "Buffers deleted for being idle.",
          buffers.expired_buffers);
  return now.Collect();
}

}  // namespace

struct Metrics::Families {
  const int64_t started = absl::ToUnixSeconds(absl::Now());
  const absl::Time steady_start = SteadyNow();
  prometheus::Registry registry;
  std::array<prometheus::Histogram*, kStages.size()> stages{};
  prometheus::Histogram* batch_size = nullptr;
  std::array<prometheus::Counter*, kLastCode + 1> errors{};  // By code.
  prometheus::Family<prometheus::Counter>* requests = nullptr;
};

Metrics::Metrics() : families_(std::make_unique<Families>()) {
  prometheus::Registry& registry = families_->registry;

  auto& stages = prometheus::BuildHistogram()
                     .Name("attnd_stage_seconds")
                     .Help("Where the time of each successful Forward, Backward or step went.")
                     .Register(registry);
  const Buckets seconds = {5e-6, 1e-5,   2.5e-5, 5e-5, 1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3,
                           1e-2, 2.5e-2, 5e-2,   0.1,  0.25, 0.5,    1,    2.5,  5,      10};
  for (size_t i = 0; i < kStages.size(); ++i) {
    families_->stages[i] = &stages.Add({{"stage", kStages[i].first}}, seconds);
  }

  families_->batch_size = &prometheus::BuildHistogram()
                               .Name("attnd_batch_size")
                               .Help("Requests that shared each launch.")
                               .Register(registry)
                               .Add({}, Buckets{1, 2, 4, 8, 16, 32, 64, 128, 256, 512});

  // Every series exists from the start, so that a rate sees the first error too.
  auto& errors = prometheus::BuildCounter()
                     .Name("attnd_errors_total")
                     .Help("Refused requests, by gRPC code.")
                     .Register(registry);
  for (int code = 1; code <= kLastCode; ++code) {
    families_->errors[code] =
        &errors.Add({{"code", absl::StatusCodeToString(static_cast<absl::StatusCode>(code))}});
  }

  families_->requests = &prometheus::BuildCounter()
                             .Name("attnd_requests_total")
                             .Help("Requests by method. Each step on a stream is one.")
                             .Register(registry);
}

Metrics::~Metrics() = default;

void Metrics::ObserveStages(const StageTimes& times) {
  for (size_t i = 0; i < kStages.size(); ++i) {
    families_->stages[i]->Observe(times.*kStages[i].second);
  }
}

void Metrics::ObserveBatch(int64_t requests) {
  families_->batch_size->Observe(static_cast<double>(requests));
}

void Metrics::CountError(absl::StatusCode code) {
  if (code != absl::StatusCode::kOk) families_->errors[static_cast<int>(code)]->Increment();
}

std::function<void()> Metrics::RequestCounter(const std::string& method) {
  return [&counter = families_->requests->Add({{"method", method}})] { counter.Increment(); };
}

Metrics::Totals Metrics::Sum() const {
  Totals totals{.time = SteadyNow() - families_->steady_start};
  for (size_t i = 0; i < kStages.size(); ++i) {
    const prometheus::ClientMetric stage = families_->stages[i]->Collect();
    totals.calls = static_cast<int64_t>(stage.histogram.sample_count);
    totals.times.*kStages[i].second = stage.histogram.sample_sum;
  }
  totals.launches = static_cast<int64_t>(families_->batch_size->Collect().histogram.sample_count);
  for (int code = 1; code <= kLastCode; ++code) {
    totals.refusals += static_cast<int64_t>(families_->errors[code]->Value());
  }
  return totals;
}

std::string Metrics::Render(Engine& engine) const {
  const prometheus::TextSerializer text;
  return text.Serialize(families_->registry.Collect()) +
         text.Serialize(StateOf(engine, families_->started));
}

}  // namespace attnd
