// The count and the log of the calls that a server refuses.
//
// Thread safety: this may be called from any thread.

#ifndef ATTND_SERVER_RPC_REFUSALS_H_
#define ATTND_SERVER_RPC_REFUSALS_H_

#include <string>

#include "absl/status/status.h"
#include "server/rpc/handlers.h"

namespace attnd::rpc {

// Where a request came from.
struct Origin {
  const char* method = "";
  const Caller* caller = nullptr;  // Null if it was not let in.
  std::string peer;
};

void NoteRefusal(const absl::Status& error, const Origin& origin, const Host& host);

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_REFUSALS_H_
