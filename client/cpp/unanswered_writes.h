// The calls that were to write to a client's buffers, and got no answer. The server may yet run
// one, so it is withdrawn before its buffer is used again.
//
// Thread safety: any method may be called from any thread.

#ifndef ATTND_CLIENT_CPP_UNANSWERED_WRITES_H_
#define ATTND_CLIENT_CPP_UNANSWERED_WRITES_H_

#include <cstdint>
#include <map>
#include <set>
#include <string>

#include "absl/base/thread_annotations.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "client/cpp/connection.h"

namespace attnd {

// Random, and never zero: the id of a call or of a writer.
uint64_t RandomId();

class UnansweredWrites {
 public:
  explicit UnansweredWrites(const Connection& connection) : connection_(connection) {}

  void Add(const std::string& buffer_id, uint64_t call_id);
  // Returns once no unanswered call can write to the buffer.
  absl::Status Withdraw(const std::string& buffer_id);
  // For a mapped buffer, whose owner may fill it at any time: withdraws its calls now, or else
  // makes every later Withdraw fail, so that nothing is computed from what they overwrite.
  void WithdrawOrBar(const std::string& buffer_id);
  // For a buffer that the client no longer has.
  void Forget(const std::string& buffer_id);

 private:
  struct Calls {
    std::set<uint64_t> ids;
    bool is_barred = false;
  };

  const Connection& connection_;
  absl::Mutex mutex_;
  std::map<std::string, Calls> by_buffer_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace attnd

#endif  // ATTND_CLIENT_CPP_UNANSWERED_WRITES_H_
