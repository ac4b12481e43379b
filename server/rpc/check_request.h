// What every request must pass, whatever its method and whichever way it came.

#ifndef ATTND_SERVER_RPC_CHECK_REQUEST_H_
#define ATTND_SERVER_RPC_CHECK_REQUEST_H_

#include <string>

#include "absl/status/status.h"
#include "google/protobuf/message.h"
#include "server/rpc/keyring.h"

namespace attnd::rpc {

// Refuses, at any depth:
//  - a field that this server doesn't know, since to ignore it could give a wrong result;
//  - another's id in a field whose name begins with session_id or buffer_id, just as if there were
//    no such thing, unless an admin asks to describe or delete a session, or to renew, whose
//    handler skips what is another's.
absl::Status CheckRequest(const google::protobuf::Message& request, const Caller& caller,
                          const std::string& replica);

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_CHECK_REQUEST_H_
