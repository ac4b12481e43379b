// Operators to and from their messages.

#ifndef ATTND_SERVER_RPC_OPERATORS_H_
#define ATTND_SERVER_RPC_OPERATORS_H_

#include "absl/status/statusor.h"
#include "attnd/v1/operator.pb.h"
#include "kernels/operator.h"

namespace attnd::rpc {

// Fills in defaults. The parameters' ranges are left to CheckOperator.
absl::StatusOr<Operator> OperatorOf(const v1::Operator& proto);

v1::Operator ToProto(const Operator& op);

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_OPERATORS_H_
