#include "proto/wire/transport.h"

#include "absl/base/call_once.h"
#include "grpc/grpc.h"

namespace attnd::wire {

void KeepGrpcRunning() {
  static absl::once_flag once;
  absl::call_once(once, grpc_init);
}

}  // namespace attnd::wire
