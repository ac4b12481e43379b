#include "client/cli/top.h"

#include <cmath>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "client/cli/table.h"
#include "common/text.h"
#include "kernels/check/refuse.h"
#include "kernels/status_macros.h"
#include "nlohmann/json.hpp"
#include "proto/wire/tensor.h"

namespace attnd::cli {
namespace {

// What happened between two readings of one run of a server.
class Interval {
 public:
  Interval(const v1::Load& before, const v1::Load& after) : before_(before), after_(after) {}

  template <typename Number>
  double Growth(Number (v1::Load::*counter)() const) const {
    return static_cast<double>((after_.*counter)() - (before_.*counter)());
  }
  double Rate(int64_t (v1::Load::*counter)() const) const {
    return Ratio(Growth(counter), Growth(&v1::Load::seconds));
  }
  double CallsPerLaunch() const {
    return Ratio(Growth(&v1::Load::calls), Growth(&v1::Load::launches));
  }
  // These two are means over the calls, in seconds.
  double Stage(double StageTimes::*stage) const {
    return Ratio(wire::FromProto(after_.times()).*stage - wire::FromProto(before_.times()).*stage,
                 Growth(&v1::Load::calls));
  }
  double Paging() const {
    return Ratio(Growth(&v1::Load::paging_seconds), Growth(&v1::Load::calls));
  }

 private:
  static double Ratio(double amount, double whole) { return whole > 0 ? amount / whole : 0; }

  const v1::Load& before_;
  const v1::Load& after_;
};

std::string TopAsText(const v1::GetServerInfoResponse& info, const Interval& interval) {
  const v1::Load& load = info.load();
  const auto traffic = [&interval](auto written, auto read) {
    return absl::StrCat(FormatBytes(std::llround(interval.Rate(written))), "/s written, ",
                        FormatBytes(std::llround(interval.Rate(read))), "/s read");
  };
  const auto stage = [&interval](auto member) { return 1e3 * interval.Stage(member); };
  Rows rows = {
      {"server", absl::StrCat(info.replica(), " on ", info.device(), ", up ",
                              absl::FormatDuration(absl::Seconds(std::floor(load.seconds()))))},
      {"calls", absl::StrFormat("%.1f/s, %.1f in a launch", interval.Rate(&v1::Load::calls),
                                interval.CallsPerLaunch())},
      {"refusals", absl::StrFormat("%.1f/s", interval.Rate(&v1::Load::refusals))},
      {"mean time", absl::StrFormat("%.3f ms: queue %.3f (paging %.3f), copies %.3f, kernel %.3f",
                                    stage(&StageTimes::total), stage(&StageTimes::queue),
                                    1e3 * interval.Paging(),
                                    stage(&StageTimes::copy_in) + stage(&StageTimes::copy_out),
                                    stage(&StageTimes::kernel))},
      {"waiting", absl::StrCat(load.waiting_requests(), " calls, with ",
                               FormatBytes(load.in_flight_bytes()), " in flight")},
      {"host traffic", traffic(&v1::Load::host_written_bytes, &v1::Load::host_read_bytes)},
      {"disk traffic", traffic(&v1::Load::disk_written_bytes, &v1::Load::disk_read_bytes)},
      {"checkpoint lag", absl::StrFormat("%.1f s", load.checkpoint_lag_seconds())},
  };
  for (auto& row : TierRows(info)) rows.push_back(std::move(row));
  return Table(rows) + DescribeOwners(info);
}

std::string TopAsJson(const v1::GetServerInfoResponse& info, const Interval& interval) {
  nlohmann::json report = {
      {"calls_per_second", interval.Rate(&v1::Load::calls)},
      {"calls_per_launch", interval.CallsPerLaunch()},
      {"refusals_per_second", interval.Rate(&v1::Load::refusals)},
      {"host_written_bytes_per_second", interval.Rate(&v1::Load::host_written_bytes)},
      {"host_read_bytes_per_second", interval.Rate(&v1::Load::host_read_bytes)},
      {"disk_written_bytes_per_second", interval.Rate(&v1::Load::disk_written_bytes)},
      {"disk_read_bytes_per_second", interval.Rate(&v1::Load::disk_read_bytes)},
      {"waiting_requests", info.load().waiting_requests()},
      {"in_flight_bytes", info.load().in_flight_bytes()},
      {"checkpoint_lag_seconds", info.load().checkpoint_lag_seconds()},
      {"sessions", info.sessions()},
      {"pool_used_bytes", info.pool_bytes() - info.pool_free_bytes()},
      {"host_cache_used_bytes", info.host_cache_used_bytes()},
      {"state_used_bytes", info.state_used_bytes()}};
  for (const auto& [name, stage] : kStages) report["mean_seconds"][name] = interval.Stage(stage);
  report["mean_seconds"]["paging"] = interval.Paging();
  return report.dump() + "\n";
}

}  // namespace

absl::Status Top(const Client& client, const TopOptions& options,
                 absl::FunctionRef<bool(const std::string&)> show) {
  if (!(options.interval_seconds >= 0.01 && options.interval_seconds <= 3600)) {
    return Refuse("--interval is ", options.interval_seconds, ", but must be from 0.01 to 3600.");
  }
  const bool is_json = options.format == Format::kJson;
  ATTND_ASSIGN_OR_RETURN(v1::GetServerInfoResponse before, client.GetServerInfo());
  for (int64_t shown = 0; !options.count || shown < *options.count; ++shown) {
    absl::SleepFor(absl::Seconds(options.interval_seconds));
    absl::StatusOr<v1::GetServerInfoResponse> now = client.GetServerInfo();
    if (absl::IsUnavailable(now.status())) {
      before.clear_load();
      if (!show(is_json ? "{\"unavailable\":true}\n" : "The server is not answering.\n")) break;
      continue;
    }
    ATTND_RETURN_IF_ERROR(now.status());
    // After a restart, or at another server behind a proxy, the counters have another origin.
    if (now->replica() != before.replica() || now->load().seconds() < before.load().seconds() ||
        now->load().calls() < before.load().calls()) {
      before.clear_load();
    }
    const Interval interval(before.load(), now->load());
    if (!show(is_json ? TopAsJson(*now, interval) : TopAsText(*now, interval))) break;
    before = *std::move(now);
  }
  return absl::OkStatus();
}

}  // namespace attnd::cli
