#include "proto/wire/status.h"

#include <cstddef>
#include <string>

#include "absl/strings/str_cat.h"
#include "attnd/errors/v1/status.pb.h"
#include "common/error_info.h"

namespace attnd::wire {
namespace {

constexpr char kErrorInfoType[] = "type.googleapis.com/google.rpc.ErrorInfo";
constexpr char kDomain[] = "attnd";

// A status travels in trailers, twice over, and clients drop trailers of more than 8 KiB.
std::string ShortMessage(const absl::Status& status) {
  constexpr size_t kLongest = 1500;
  return absl::StrCat(status.message().substr(0, kLongest),
                      status.message().size() > kLongest ? "..." : "");
}

// These two serve errors::v1::ErrorInfo and v1::Refusal alike.
template <typename Proto>
void WriteInfo(const absl::Status& status, Proto& proto) {
  const ErrorInfo info = GetErrorInfo(status);
  proto.set_reason(info.reason);
  for (const auto& [key, value] : info.metadata) (*proto.mutable_metadata())[key] = value;
}

template <typename Proto>
ErrorInfo ReadInfo(const Proto& proto) {
  ErrorInfo info{.reason = proto.reason()};
  for (const auto& entry : proto.metadata()) info.metadata[entry.first] = entry.second;
  return info;
}

}  // namespace

grpc::Status ToGrpc(const absl::Status& status) {
  if (status.ok()) return grpc::Status::OK;
  errors::v1::ErrorInfo info;
  info.set_domain(kDomain);
  WriteInfo(status, info);

  errors::v1::Status details;
  details.set_code(status.raw_code());
  details.set_message(ShortMessage(status));
  google::protobuf::Any& any = *details.add_details();
  any.set_type_url(kErrorInfoType);
  any.set_value(info.SerializeAsString());
  return {static_cast<grpc::StatusCode>(status.code()), details.message(),
          details.SerializeAsString()};
}

absl::Status FromGrpc(const grpc::Status& status) {
  if (status.ok()) return absl::OkStatus();
  absl::Status error(static_cast<absl::StatusCode>(status.error_code()), status.error_message());
  errors::v1::Status details;
  if (!details.ParseFromString(status.error_details())) return error;
  for (const google::protobuf::Any& any : details.details()) {
    errors::v1::ErrorInfo info;
    if (any.type_url() == kErrorInfoType && info.ParseFromString(any.value())) {
      return WithErrorInfo(error, ReadInfo(info));
    }
  }
  return error;
}

v1::Refusal ToRefusal(const absl::Status& error) {
  v1::Refusal refusal;
  refusal.set_code(error.raw_code());
  refusal.set_message(ShortMessage(error));
  WriteInfo(error, refusal);
  return refusal;
}

absl::Status FromRefusal(const v1::Refusal& refusal) {
  const auto code = refusal.code() == 0 ? absl::StatusCode::kUnknown
                                        : static_cast<absl::StatusCode>(refusal.code());
  return WithErrorInfo(absl::Status(code, refusal.message()), ReadInfo(refusal));
}

}  // namespace attnd::wire
