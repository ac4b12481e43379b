#ifndef ATTND_KERNELS_CHECK_REFUSE_H_
#define ATTND_KERNELS_CHECK_REFUSE_H_

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"

namespace attnd {

// An InvalidArgument whose message joins the pieces.
template <typename... Pieces>
absl::Status Refuse(const Pieces&... pieces) {
  return absl::InvalidArgumentError(absl::StrCat(pieces...));
}

}  // namespace attnd

#endif  // ATTND_KERNELS_CHECK_REFUSE_H_
