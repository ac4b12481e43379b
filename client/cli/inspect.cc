#include "client/cli/inspect.h"

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "client/cli/table.h"
#include "common/printable.h"
#include "common/text.h"
#include "google/protobuf/util/json_util.h"
#include "kernels/check/refuse.h"
#include "kernels/status_macros.h"
#include "proto/wire/tensor.h"

namespace attnd::cli {
namespace {

using absl::StrCat;

absl::StatusOr<std::string> AsJson(const google::protobuf::Message& message) {
  google::protobuf::util::JsonPrintOptions options;
  options.preserve_proto_field_names = true;
  std::string json;
  const auto status = google::protobuf::util::MessageToJsonString(message, &json, options);
  if (!status.ok()) return absl::InternalError(std::string(status.message()));
  return json;
}

absl::StatusOr<std::string> JsonLine(const google::protobuf::Message& message) {
  ATTND_ASSIGN_OR_RETURN(const std::string json, AsJson(message));
  return json + "\n";
}

std::string Time(const google::protobuf::Duration& time) {
  constexpr int kNanosInTenth = 100'000'000;
  return absl::FormatDuration(absl::Seconds(time.seconds()) +
                              absl::Milliseconds(time.nanos() / kNanosInTenth * 100));
}

const char* CacheNote(const v1::LayerSpec& spec) {
  if (spec.latent()) return ",latent";
  return spec.cache_dtype() == v1::CACHE_TYPE_INT8 ? ",int8" : "";
}

std::string Heads(const v1::LayerSpec& spec) {
  const std::string heads = StrCat(spec.query_heads(), "/", spec.kv_heads());
  return spec.value_heads() == 0 ? heads : StrCat(heads, "/", spec.value_heads());
}

std::string UseOfTier(int64_t used, int64_t bytes) {
  return bytes == 0 ? "off" : StrCat(FormatBytes(used), " of at most ", FormatBytes(bytes));
}

// The highest tier of each of its pages, such as "pool+host".
std::string Tiers(const v1::Session& session) {
  std::vector<std::string> tiers;
  const int64_t parked = session.host_bytes() + session.disk_bytes();
  if (parked == 0 || parked < session.pool_bytes()) tiers.emplace_back("pool");
  if (session.host_bytes() > 0) tiers.emplace_back("host");
  if (session.disk_bytes() > 0) tiers.emplace_back("disk");
  return absl::StrJoin(tiers, "+");
}

std::string Ttl(const v1::Session& session) {
  if (session.revoked()) return "revoked";
  return session.unclaimed() ? "unclaimed" : Time(session.ttl());
}

std::string OrDash(const std::string& text) { return text.empty() ? "-" : text; }

// A value is in quotes unless it is one plain word, so that none can pass for several labels.
std::string LabelsOf(const v1::Session& session) {
  const auto is_plain = [](char c) {
    return absl::ascii_isalnum(c) || absl::StrContains("._-/:@+", c);
  };
  std::vector<std::string> pairs;
  for (const auto& [name, value] : Labels(session.labels().begin(), session.labels().end())) {
    pairs.push_back(
        StrCat(Printable(name), "=",
               std::ranges::all_of(value, is_plain) ? value : PrintableInQuotes(value)));
  }
  return OrDash(absl::StrJoin(pairs, ","));
}

}  // namespace

absl::StatusOr<Labels> ParseLabels(const std::vector<std::string>& pairs) {
  Labels labels;
  for (const std::string& pair : pairs) {
    const size_t sign = pair.find('=');
    if (sign == std::string::npos) return Refuse("--label ", Quoted(pair), " is not NAME=VALUE.");
    if (!labels.emplace(pair.substr(0, sign), pair.substr(sign + 1)).second) {
      return Refuse("--label names ", Quoted(pair.substr(0, sign)),
                    " twice, but a label has one value.");
    }
  }
  return labels;
}

Rows TierRows(const v1::GetServerInfoResponse& info) {
  return {{"pool", StrCat(FormatBytes(info.pool_free_bytes()), " free of ",
                          FormatBytes(info.pool_bytes()))},
          {"host cache", UseOfTier(info.host_cache_used_bytes(), info.host_cache_bytes())},
          {"state folder", UseOfTier(info.state_used_bytes(), info.state_bytes())},
          {"sessions", StrCat(info.sessions(), " of at most ", info.limits().max_sessions())}};
}

std::string DescribeOwners(const v1::GetServerInfoResponse& info) {
  if (info.owners().empty()) return "";
  Rows rows = {{"TOKEN", "SESSIONS", "MEMORY", "LONGEST TTL", "ROLE"}};
  for (const v1::Owner& owner : info.owners()) {
    rows.push_back(
        {owner.name(),
         StrCat(owner.sessions(),
                owner.has_max_sessions() ? StrCat(" of ", owner.max_sessions()) : ""),
         StrCat(FormatBytes(owner.bytes()),
                owner.has_max_bytes() ? StrCat(" of ", FormatBytes(owner.max_bytes())) : ""),
         owner.has_max_ttl() ? Time(owner.max_ttl()) : "-", owner.admin() ? "admin" : "-"});
  }
  return StrCat("\n", Table(rows));
}

absl::StatusOr<std::string> DescribeServer(const Client& client, Format format) {
  ATTND_ASSIGN_OR_RETURN(const v1::GetServerInfoResponse info, client.GetServerInfo());
  if (format == Format::kJson) return JsonLine(info);
  const v1::Limits& limits = info.limits();
  Rows rows = {
      {"address", client.address()},
      {"path", PathName(client.path())},
      {"version", info.version()},
      {"replica", info.replica()},
      {"device", StrCat(info.device(), " (", info.device_name(), ")")},
      {"kernels", info.code_path()},
  };
  const Rows limit_rows = {
      {"outside the pool", StrCat("at most ", FormatBytes(limits.max_session_host_bytes()))},
      {"buffers", StrCat(info.buffers(), " of at most ", limits.max_buffers())},
      {"device buffers", StrCat(FormatBytes(info.device_buffer_bytes()), " of at most ",
                                FormatBytes(limits.max_device_buffer_bytes()))},
      {"host buffers", StrCat(FormatBytes(info.host_buffer_bytes()), " of at most ",
                              FormatBytes(limits.max_host_buffer_bytes()))},
      {"largest message", FormatBytes(limits.max_message_bytes())},
      {"largest call", FormatBytes(limits.max_call_bytes())},
      {"most work", absl::StrFormat("%g multiply-adds a call", limits.max_call_work())},
      {"most in flight", FormatBytes(limits.max_bytes_in_flight())},
      {"most forks", StrCat(limits.max_forks(), " a call")},
      {"client_state", StrCat("at most ", FormatBytes(limits.max_client_state_bytes()))},
      {"largest shape",
       absl::StrFormat("%d layers, %d tokens, %d heads, dim %d (recurrent: %d)",
                       limits.max_layers(), limits.max_tokens(), limits.max_heads(),
                       limits.max_dim(), limits.max_recurrent_dim())},
  };
  for (const Rows& more : {TierRows(info), limit_rows})
    rows.insert(rows.end(), more.begin(), more.end());
  return Table(rows) + DescribeOwners(info);
}

absl::StatusOr<std::string> DescribeSessions(const Client& client, const ListOptions& options,
                                             Format format) {
  ATTND_ASSIGN_OR_RETURN(const std::vector<v1::Session> sessions, client.ListSessions(options));
  if (format == Format::kJson) {
    v1::ListSessionsResponse all;
    all.mutable_sessions()->Add(sessions.begin(), sessions.end());
    return JsonLine(all);
  }
  Rows rows = {
      {"ID", "LAYERS", "TOKENS", "MEMORY", "IDLE", "TTL", "UNSHARED", "TIER", "OWNER", "LABELS"}};
  for (const v1::Session& session : sessions) {
    rows.push_back({session.id(), StrCat(session.layer_count()), StrCat(session.tokens()),
                    FormatBytes(session.pool_bytes()), Time(session.idle()), Ttl(session),
                    FormatBytes(session.unshared_bytes()), Tiers(session), OrDash(session.owner()),
                    LabelsOf(session)});
  }
  return Table(rows);
}

absl::StatusOr<std::string> DescribeSession(const Client& client, const std::string& id,
                                            Format format) {
  ATTND_ASSIGN_OR_RETURN(const v1::Session session, client.GetSession(id));
  if (format == Format::kJson) return JsonLine(session);
  Rows layers = {
      {"LAYER", "LENGTH", "PREVIOUS", "EARLIEST", "SERIAL", "DTYPE", "HEADS", "DIMS", "OPERATOR"}};
  for (const v1::Layer& layer : session.layers()) {
    const v1::LayerSpec& spec = layer.spec();
    ATTND_ASSIGN_OR_RETURN(const DType dtype, wire::FromProto("A layer", spec.dtype()));
    ATTND_ASSIGN_OR_RETURN(std::string op, AsJson(spec.op()));
    layers.push_back({StrCat(layers.size() - 1), StrCat(layer.length()),
                      StrCat(layer.previous_start()), StrCat(layer.earliest()),
                      StrCat(layer.serial()), StrCat(DTypeName(dtype), CacheNote(spec)),
                      Heads(spec), StrCat(spec.key_dim(), "/", spec.value_dim()), std::move(op)});
  }
  return StrCat(
      Table({{"id", session.id()},
             {"owner", StrCat(OrDash(session.owner()), session.revoked() ? " (revoked)" : "")},
             {"labels", LabelsOf(session)},
             {"memory", FormatBytes(session.pool_bytes())},
             {"unshared", FormatBytes(session.unshared_bytes())},
             {"tier", Tiers(session)},
             {"idle", StrCat(Time(session.idle()), " of ", Time(session.ttl()))}}),
      "\n", Table(layers));
}

}  // namespace attnd::cli
