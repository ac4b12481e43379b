// A session's checkpoint as the bytes that the catalogue keeps, and the sessions that come back
// from a catalogue's contents.

#ifndef ATTND_SERVER_STORAGE_CHECKPOINT_H_
#define ATTND_SERVER_STORAGE_CHECKPOINT_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "server/state/session_store.h"
#include "server/storage/catalogue.h"

namespace attnd {

struct Checkpoint {
  SessionInfo session;  // What checkpoint.proto lists of it.
  // For each page of each layer.
  std::vector<int64_t> slots;
  std::vector<uint64_t> checksums;
};

std::string EncodeCheckpoint(const Checkpoint& checkpoint);
// Gives a row's pages these slots. False if it is damaged, and so can't be restored anyway.
bool MoveCheckpoint(Catalogue::Row& row, absl::Span<const int64_t> slots);

struct Recovery {
  struct Restored {
    SessionPtr session;
    std::vector<PageId> pages;  // The caller must Unkeep them.
  };
  struct Damaged {
    std::string id;
    std::string why;
  };

  std::vector<Restored> restored;
  std::vector<Damaged> damaged;
};

// Adds the sessions to a store that has a disk and no page, without reading any page. It first
// gives `add_chunk` the offset of each chunk that they use. FailedPrecondition, with nothing added,
// if one is whole but is not for this server.
absl::StatusOr<Recovery> Recover(const Catalogue::Contents& contents, SessionStore& store,
                                 absl::FunctionRef<absl::Status(int64_t)> add_chunk);

}  // namespace attnd

#endif  // ATTND_SERVER_STORAGE_CHECKPOINT_H_
