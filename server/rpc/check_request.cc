#include "server/rpc/check_request.h"

#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "attnd/v1/attention_service.pb.h"
#include "google/protobuf/descriptor.h"
#include "google/protobuf/unknown_field_set.h"
#include "kernels/check/refuse.h"
#include "kernels/status_macros.h"
#include "server/state/ids.h"

namespace attnd::rpc {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

struct RequestChecker {
  absl::Status Check(absl::string_view name, const Message& message) const {
    const google::protobuf::Reflection& reflection = *message.GetReflection();
    if (const auto& unknown = reflection.GetUnknownFields(message); !unknown.empty()) {
      return Refuse(name, " has field number ", unknown.field(0).number(),
                    ", which this server doesn't know. Is the client newer than the server?");
    }
    std::vector<const FieldDescriptor*> fields;
    reflection.ListFields(message, &fields);
    for (const FieldDescriptor* field : fields) {
      const bool repeats = field->is_repeated();
      for (int i = 0; i < (repeats ? reflection.FieldSize(message, field) : 1); ++i) {
        if (field->type() == FieldDescriptor::TYPE_MESSAGE) {
          ATTND_RETURN_IF_ERROR(
              Check(field->name(), repeats ? reflection.GetRepeatedMessage(message, field, i)
                                           : reflection.GetMessage(message, field)));
        } else if (field->type() == FieldDescriptor::TYPE_STRING && checks_owner) {
          ATTND_RETURN_IF_ERROR(
              CheckOwner(field->name(), repeats ? reflection.GetRepeatedString(message, field, i)
                                                : reflection.GetString(message, field)));
        }
      }
    }
    return absl::OkStatus();
  }

  absl::Status CheckOwner(absl::string_view name, absl::string_view id) const {
    for (const IdKind& kind : {kSessionIds, kBufferIds}) {
      if (absl::StartsWith(name, absl::StrCat(kind.noun, "_id")) && OwnerOf(id) != caller.owner) {
        return NoSuch(kind, id, replica);
      }
    }
    return absl::OkStatus();
  }

  const Caller& caller;
  const std::string& replica;
  const bool checks_owner;
};

}  // namespace

absl::Status CheckRequest(const Message& request, const Caller& caller,
                          const std::string& replica) {
  const google::protobuf::Descriptor* type = request.GetDescriptor();
  const bool administers =
      caller.token.is_admin &&
      (type == v1::GetSessionRequest::descriptor() ||
       type == v1::DeleteSessionRequest::descriptor() || type == v1::RenewRequest::descriptor());
  return RequestChecker{caller, replica, !caller.owner.empty() && !administers}.Check("The request",
                                                                                      request);
}

}  // namespace attnd::rpc
