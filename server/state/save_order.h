// The order in which a server that stops saves its sessions.
//
// A fork costs its client nothing, but takes a file. Disk or time may run out, and must not be
// spent on one client's forks first.

#ifndef ATTND_SERVER_STATE_SAVE_ORDER_H_
#define ATTND_SERVER_STATE_SAVE_ORDER_H_

#include <vector>

#include "server/state/session.h"

namespace attnd {

// Owners take turns, and so do each owner's families of forks.
void SortForSaving(std::vector<DetachedSession>& sessions);

}  // namespace attnd

#endif  // ATTND_SERVER_STATE_SAVE_ORDER_H_
