#ifndef ATTND_SERVER_RPC_KNOWN_FIELDS_H_
#define ATTND_SERVER_RPC_KNOWN_FIELDS_H_

#include "absl/status/status.h"
#include "google/protobuf/message.h"
#include "google/protobuf/unknown_field_set.h"
#include "kernels/refuse.h"

namespace attnd::rpc {

// A newer client's field could change the result, so to ignore it would give a wrong one.
inline absl::Status CheckKnown(const char* name, const google::protobuf::Message& proto) {
  const google::protobuf::UnknownFieldSet& unknown = proto.GetReflection()->GetUnknownFields(proto);
  if (unknown.empty()) return absl::OkStatus();
  return Refuse(name, " has field number ", unknown.field(0).number(),
                ", which this server doesn't know. Is the client newer than the server?");
}

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_KNOWN_FIELDS_H_
