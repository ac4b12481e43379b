#include "proto/wire/kinds.h"

#include "absl/strings/str_cat.h"
#include "google/protobuf/descriptor.h"

namespace attnd::wire {

std::string KindNames() {
  const google::protobuf::OneofDescriptor& kinds =
      *v1::Operator::descriptor()->FindOneofByName("kind");
  std::string names(kinds.field(0)->name());
  for (int i = 1; i < kinds.field_count(); ++i) {
    absl::StrAppend(&names, i + 1 < kinds.field_count() ? ", " : " and ", kinds.field(i)->name());
  }
  return names;
}

bool HasLse(const v1::Operator& op) { return !HasState(op) && !op.has_video_sparse(); }

bool HasState(const v1::Operator& op) {
  return op.has_linear() || op.has_gated_linear() || op.has_delta_rule();
}

}  // namespace attnd::wire
