// The thread that renews the sessions and buffers whose handles a client holds, and that deletes
// the buffers of calls that ran out of time. It starts when it first has work.
//
// Thread safety: any method may be called from any thread.

#ifndef ATTND_CLIENT_CPP_UPKEEP_H_
#define ATTND_CLIENT_CPP_UPKEEP_H_

#include <map>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "attnd/v1/attention_service.pb.h"
#include "client/cpp/connection.h"

namespace attnd {

class Upkeep {
 public:
  explicit Upkeep(const Connection& connection) : connection_(connection) {}
  ~Upkeep();

  // These two renew it for as long as their result lives.
  std::shared_ptr<const void> Hold(const v1::Session& session);
  std::shared_ptr<const void> Hold(const v1::Buffer& buffer);
  void DeleteLater(std::string buffer_id);

 private:
  struct Held {
    std::string id;
    bool is_session = false;
    absl::Duration period;
  };

  std::shared_ptr<const void> Hold(Held held, absl::Duration idle);
  void WakeThread() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Run();
  // A request for each replica, with all that is held there. It schedules the next renewal.
  std::map<std::string, v1::RenewRequest> PlanRenewal() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Connection& connection_;
  absl::Mutex mutex_;
  absl::CondVar changed_;
  std::vector<std::weak_ptr<const Held>> held_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::string> to_delete_ ABSL_GUARDED_BY(mutex_);
  absl::Time next_renewal_ ABSL_GUARDED_BY(mutex_) = absl::InfiniteFuture();
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace attnd

#endif  // ATTND_CLIENT_CPP_UPKEEP_H_
