// A short wait that keeps its thread awake, since to sleep and wake again can take as long as a
// decode step.
//
// Thread safety: this may be called from any thread.

#ifndef ATTND_PROTO_WIRE_LINGER_H_
#define ATTND_PROTO_WIRE_LINGER_H_

#include "absl/functional/function_ref.h"

namespace attnd::wire {

// Polls `is_ready` for up to 2 ms, and says whether it became true. So that the cores aren't all
// spent on polling, it gives up at once if several threads of the process are lingering already.
bool Linger(absl::FunctionRef<bool()> is_ready);

}  // namespace attnd::wire

#endif  // ATTND_PROTO_WIRE_LINGER_H_
