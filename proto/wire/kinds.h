// What both ends need to know of an operator's kind, from its message.

#ifndef ATTND_PROTO_WIRE_KINDS_H_
#define ATTND_PROTO_WIRE_KINDS_H_

#include <string>

#include "attnd/v1/operator.pb.h"

namespace attnd::wire {

// "dense, neighborhood, ... and delta_rule".
std::string KindNames();

// Which further output the operator has.
bool HasLse(const v1::Operator& op);
bool HasState(const v1::Operator& op);

}  // namespace attnd::wire

#endif  // ATTND_PROTO_WIRE_KINDS_H_
