// Choosing a device, and finding out whether it works.

#include "gmock/gmock.h"
#include "kernels/backend.h"
#include "kernels/check/device.h"
#include "kernels/cuda/gpu_search.h"

namespace attnd::kernel_test {
namespace {

using ::testing::HasSubstr;

TEST(OpenBackendTest, RefusesOtherNames) {
  for (const char* device : {"", "gpu", "cuda:", "cuda:-1", "cuda:x"}) {
    EXPECT_EQ(OpenBackend(device).status().code(), absl::StatusCode::kInvalidArgument) << device;
  }
  EXPECT_EQ(OpenBackend("cuda:999").status().code(), absl::StatusCode::kFailedPrecondition);
}

TEST(OpenBackendTest, AutoTakesAGpuIfThereIsOne) {
  const auto backend = OpenBackend("auto", {.scratch_bytes = 1 << 20});
  ASSERT_TRUE(backend.ok()) << backend.status();
  EXPECT_EQ((*backend)->info().is_gpu, OpenBackend("cuda", {.scratch_bytes = 1 << 20}).ok());
}

// "auto" takes the CPU after FailedPrecondition, and after nothing else.
TEST(GpuSearchTest, OnlyAMissingOrHiddenGpuIsAReasonForTheCpu) {
  for (const cuda::FailedSearch& search : std::initializer_list<cuda::FailedSearch>{
           {},
           {.has_driver = true},
           {.visible_devices = "0"},
           {.has_driver = true, .has_device_files = true, .visible_devices = "7"},
           {.driver_answered = true,
           .has_driver = true,
           .has_device_files = true,
           .visible_devices = ""},
           {.has_device_files = true, .visible_devices = "-1"}}) {
    EXPECT_TRUE(absl::IsFailedPrecondition(search.ToStatus())) << search.ToStatus();
  }
}

TEST(GpuSearchTest, AGpuThatCannotBeUsedGivesTheDriversError) {
  for (const cuda::FailedSearch& search : std::initializer_list<cuda::FailedSearch>{
           {.error = "too old", .driver_answered = true, .has_driver = true},
           {.error = "too old",
           .driver_answered = true,
           .has_driver = true,
           .visible_devices = "0"},
           {.error = "no permission", .has_driver = true, .has_device_files = true},
           {.has_device_files = true}}) {
    EXPECT_TRUE(absl::IsInternal(search.ToStatus())) << search.ToStatus();
    EXPECT_THAT(search.ToStatus().ToString(),
                HasSubstr(search.has_driver ? search.error : "libcuda"));
  }
}

// The CPU, but its Forward does nothing and returns `answer`.
class IdleBackend final : public Backend {
 public:
  explicit IdleBackend(absl::Status answer) : answer_(std::move(answer)) {}

  const DeviceInfo& info() const override { return cpu_->info(); }
  absl::StatusOr<int64_t> FreeBytes() const override { return cpu_->FreeBytes(); }
  absl::StatusOr<Memory> Allocate(MemoryKind kind, int64_t bytes) override {
    return cpu_->Allocate(kind, bytes);
  }
  absl::StatusOr<std::unique_ptr<Event>> NewEvent() override { return cpu_->NewEvent(); }
  absl::Status Record(Lane lane, Event& event) override { return cpu_->Record(lane, event); }
  absl::Status Copy(Lane lane, std::byte* to, const std::byte* from, int64_t bytes) override {
    return cpu_->Copy(lane, to, from, bytes);
  }
  absl::Status Forward(const ForwardCall&) override { return answer_; }

  absl::StatusOr<SharedMemory> AllocateShared(MemoryKind, int64_t) override { return Unused(); }
  absl::StatusOr<std::unique_ptr<GrowingMemory>> AllocateGrowing(int64_t) override {
    return Unused();
  }
  absl::Status Fill(Lane, std::byte*, uint8_t, int64_t) override { return Unused(); }
  absl::Status Admit(const ForwardCall&) const override { return Unused(); }
  absl::Status Admit(const StepCall&) const override { return Unused(); }
  absl::Status Admit(const ScanCall&) const override { return Unused(); }
  absl::StatusOr<int64_t> WorkspaceBytes(const BackwardCall&) const override { return Unused(); }
  absl::StatusOr<int64_t> WorkspaceBytes(const ScanBackwardCall&) const override {
    return Unused();
  }
  absl::Status Step(const StepCall&) override { return Unused(); }
  absl::Status Scan(const ScanCall&) override { return Unused(); }
  absl::Status Backward(const BackwardCall&) override { return Unused(); }
  absl::Status Backward(const ScanBackwardCall&) override { return Unused(); }

 private:
  static absl::Status Unused() {
    return absl::UnimplementedError("The check has no use for this.");
  }

  const absl::Status answer_;
  const std::unique_ptr<Backend> cpu_ = OpenBackend("cpu", {.scratch_bytes = 1 << 20}).value();
};

TEST(SelfCheckTest, PassesOnlyABackendThatComputes) {
  const absl::Status working =
      CheckThatItComputes(*OpenBackend("cpu", {.scratch_bytes = 1 << 20}).value());
  EXPECT_TRUE(working.ok()) << working;

  IdleBackend silent(absl::OkStatus());
  EXPECT_THAT(CheckThatItComputes(silent).ToString(), HasSubstr("gave 0 and not 2"));
  IdleBackend refusing(absl::InternalError("no kernel image"));
  EXPECT_THAT(CheckThatItComputes(refusing).ToString(), HasSubstr("no kernel image"));
}

}  // namespace
}  // namespace attnd::kernel_test
