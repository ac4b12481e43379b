// The rule that lets one writer at a time change a layer.
//
// A position can't tell a retry from another writer's append, nor a replaced step from the one that
// replaced it. So every change gives a layer a new version, and a request names the version that it
// builds on. Only the writer of the last change, who may never have heard of its outcome, can still
// build on the version before it.

#ifndef ATTND_SERVER_STATE_VERSIONS_H_
#define ATTND_SERVER_STATE_VERSIONS_H_

#include <cstdint>

namespace attnd {

// Who asks for a change, and on what it builds. A zero opts out of that field's check.
struct Authorship {
  uint64_t serial = 0;
  uint64_t base_version = 0;
  uint64_t writer = 0;
  uint64_t client_state_serial = 0;
};

// A layer's version, and the change that led to it.
struct LastChange {
  // Whether a change that keeps only the first `kept` tokens takes this one's place.
  bool IsRedoneBy(const Authorship& author, uint64_t kept) const {
    return writer != 0 && author.writer == writer && author.base_version == base_version &&
           kept <= kept_tokens;
  }

  uint64_t version = 0;
  uint64_t writer = 0;
  uint64_t base_version = 0;
  uint64_t kept_tokens = 0;  // A step's position, or a truncation's length.
  uint64_t sink_stamp = 0;   // As in session.proto. It outlasts changes that bring no sink_k.
  // The layer came back from a checkpoint after a crash, so later changes may have been lost.
  bool is_recovered = false;
};

}  // namespace attnd

#endif  // ATTND_SERVER_STATE_VERSIONS_H_
