// What takes an engine's checked jobs through its device. A server's is the Dispatcher, which
// batches the calls of many clients. An embedded engine's is the DirectExecutor.
//
// Once the device has failed, the calls that it had begun are Internal and all others Unavailable.
//
// Thread safety: any method may be called from any thread.

#ifndef ATTND_SERVER_ENGINE_EXECUTOR_H_
#define ATTND_SERVER_ENGINE_EXECUTOR_H_

#include <cstddef>
#include <cstdint>
#include <set>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "common/error_info.h"
#include "common/host_tensor.h"
#include "server/engine/job.h"
#include "server/engine/requests.h"

namespace attnd {

class Executor {
 public:
  virtual ~Executor() = default;

  // Returns once the caller may use the job's outputs, with the times of the queue and the device.
  virtual absl::StatusOr<StageTimes> Run(Job job, const IsAbandoned& is_abandoned) = 0;
  // In place of Run, for a job with nothing to compute: zeros a result in a buffer or a loan.
  virtual absl::Status Zero(const Job& job, const Operand& result) = 0;
  // Blocks until the launches that have begun are done. An error if the device has failed.
  virtual absl::Status AwaitLaunches() = 0;
  // The same for those up to this number, and perhaps for others. A launch whose steps are all
  // refused ends before those that are ahead of it.
  virtual absl::Status AwaitLaunch(int64_t /*number*/) { return AwaitLaunches(); }
  // The numbers of the launches that are under way, once there are at most `most`. The same error.
  virtual absl::StatusOr<std::set<int64_t>> LaunchesUnderWay(size_t most) = 0;
  // Gives back to the system what memory it can.
  virtual void Shrink() {}

  // Refuses the jobs that wait and all later ones with `why`. Those on the device finish.
  virtual void Close(const absl::Status& why) = 0;
  // Closes for good, and returns the error for the calls that were lost.
  virtual absl::Status Fault(const absl::Status& cause) = 0;

  // Whether a step that should take a fraction of a millisecond may be on the device.
  virtual bool MayHaveShortJob() const { return true; }
  // Jobs that are yet to go to the compute lane.
  virtual int64_t waiting() const { return 0; }

 protected:
  static absl::Status DeviceFailed(absl::StatusCode code, const absl::Status& cause) {
    return WithErrorInfo(
        {code, absl::StrCat("The device failed, and what no checkpoint holds is lost: ",
                            cause.message())},
        {.reason = "DEVICE_FAILED"});
  }
};

}  // namespace attnd

#endif  // ATTND_SERVER_ENGINE_EXECUTOR_H_
