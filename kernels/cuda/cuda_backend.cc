#include "kernels/cuda/cuda_backend.h"

#include <glob.h>

#include <cstdlib>
#include <utility>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "kernels/check/device.h"
#include "kernels/cuda/driver.h"
#include "kernels/cuda/gpu_search.h"
#include "kernels/cuda/growing_memory.h"
#include "kernels/cuda/handles.h"
#include "kernels/cuda/launch_queue.h"
#include "kernels/cuda/recurrent/runner.h"
#include "kernels/cuda/shared_memory.h"
#include "kernels/cuda/softmax/band/runner.h"
#include "kernels/cuda/softmax/runner.h"
#include "kernels/status_macros.h"

namespace attnd::cuda {
namespace {

constexpr int kOldestMajor = 8;
constexpr int kHopperMajor = 9;
constexpr int kLanes = 3;

#ifdef ATTND_WITH_SM90
constexpr bool kBuiltForHopper = true;
#else
constexpr bool kBuiltForHopper = false;
#endif

// CUDA keeps a current device for each thread, and would open a context on GPU 0 for a new one.
absl::Status SelectGpu(int index) { return Check(cudaSetDevice(index), "selecting the GPU"); }

class CudaEvent final : public Event {
 public:
  CudaEvent(int gpu, EventHandle handle) : gpu_(gpu), handle_(std::move(handle)) {}

  static cudaEvent_t Of(const Event& event) {
    return static_cast<const CudaEvent&>(event).handle_.get();
  }

  absl::Status Wait() const override {
    ATTND_RETURN_IF_ERROR(SelectGpu(gpu_));
    return Check(cudaEventSynchronize(handle_.get()), "running queued work");
  }

  absl::StatusOr<double> SecondsSince(const Event& earlier) const override {
    ATTND_RETURN_IF_ERROR(SelectGpu(gpu_));
    float milliseconds = 0;
    ATTND_RETURN_IF_ERROR(
        Check(cudaEventElapsedTime(&milliseconds, Of(earlier), handle_.get()), "reading a time"));
    return milliseconds / 1e3;
  }

 private:
  int gpu_;
  EventHandle handle_;
};

class CudaBackend final : public Backend {
 public:
  struct Parts {
    int index;
    DeviceInfo info;
    std::vector<StreamHandle> lanes;
    Memory scratch;
    Memory counters;
    LaunchQueue queue;
    SoftmaxRunner softmax;
    ScanRunner scans;
  };

  explicit CudaBackend(Parts parts) : parts_(std::move(parts)) {}

  const DeviceInfo& info() const override { return parts_.info; }

  absl::StatusOr<int64_t> FreeBytes() const override {
    ATTND_RETURN_IF_ERROR(Enter());
    size_t free = 0;
    size_t total = 0;
    ATTND_RETURN_IF_ERROR(Check(cudaMemGetInfo(&free, &total), "asking for free memory"));
    return static_cast<int64_t>(free);
  }

  absl::StatusOr<Memory> Allocate(MemoryKind kind, int64_t bytes) override {
    ATTND_RETURN_IF_ERROR(Enter());
    return AllocateMemory(kind, bytes);
  }

  absl::StatusOr<SharedMemory> AllocateShared(MemoryKind kind, int64_t bytes) override {
    ATTND_RETURN_IF_ERROR(Enter());
    if (kind == MemoryKind::kPinnedHost) return AllocateSharedPinned(parts_.index, bytes);
    ATTND_ASSIGN_OR_RETURN(SharedMemory shared, AllocateSharedOnGpu(parts_.index, bytes));
    ATTND_RETURN_IF_ERROR(Fill(Lane::kCopyIn, shared.memory.get(), 0, bytes));
    ATTND_RETURN_IF_ERROR(Check(cudaStreamSynchronize(StreamOf(Lane::kCopyIn)), "clearing memory"));
    return shared;
  }

  absl::StatusOr<std::unique_ptr<Event>> NewEvent() override {
    ATTND_RETURN_IF_ERROR(Enter());
    ATTND_ASSIGN_OR_RETURN(EventHandle handle, MakeEvent(cudaEventDefault));
    return std::make_unique<CudaEvent>(parts_.index, std::move(handle));
  }

  absl::StatusOr<std::unique_ptr<GrowingMemory>> AllocateGrowing(int64_t bytes) override {
    ATTND_RETURN_IF_ERROR(Enter());
    return ReserveOnGpu(parts_.index, bytes);
  }

  absl::Status UseStream(void* handle, const Event& after) override {
    ATTND_RETURN_IF_ERROR(Enter());
    auto* const stream = static_cast<cudaStream_t>(handle);
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    const cudaError_t asked = cudaStreamIsCapturing(stream, &capture);
    if (asked == cudaErrorStreamCaptureImplicit || capture != cudaStreamCaptureStatusNone) {
      cudaGetLastError();
      return absl::FailedPreconditionError(
          "The stream is being captured, but a CUDA graph can't replay a call to attnd: it is "
          "planned on the host each time. Make the call outside the graph.");
    }
    ATTND_RETURN_IF_ERROR(Check(asked, "looking at the caller's stream"));
    // One handle names a different stream in each thread.
    if (stream == compute_ && stream != cudaStreamPerThread) return absl::OkStatus();
    compute_ = stream;
    parts_.queue.set_stream(stream);
    return Check(cudaStreamWaitEvent(stream, CudaEvent::Of(after)), "changing streams");
  }

  absl::Status Record(Lane lane, Event& event) override {
    ATTND_RETURN_IF_ERROR(Enter());
    return Check(cudaEventRecord(CudaEvent::Of(event), StreamOf(lane)), "recording an event");
  }

  absl::Status Copy(Lane lane, std::byte* to, const std::byte* from, int64_t bytes) override {
    if (bytes == 0) return absl::OkStatus();
    ATTND_RETURN_IF_ERROR(Enter());
    return Check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, StreamOf(lane)), "copying");
  }

  absl::Status Fill(Lane lane, std::byte* to, uint8_t value, int64_t bytes) override {
    if (bytes == 0) return absl::OkStatus();
    ATTND_RETURN_IF_ERROR(Enter());
    return Check(cudaMemsetAsync(to, value, bytes, StreamOf(lane)), "filling memory");
  }

  absl::Status Admit(const ForwardCall& call) const override {
    if (IsBand(call)) return absl::OkStatus();
    return parts_.softmax.Admit(softmax::ProblemOf(call));
  }
  absl::Status Admit(const StepCall& call) const override {
    return parts_.softmax.Admit(softmax::ProblemOf(call));
  }

  absl::StatusOr<int64_t> WorkspaceBytes(const BackwardCall& call) const override {
    if (IsBand(call)) return 0;
    if (std::holds_alternative<VideoSparse>(call.forward.op.kind))
      return softmax::VideoSparseWorkspaceBytes(*this, call);
    return parts_.softmax.AdmitBackward(softmax::ProblemOf(call.forward));
  }

  absl::Status Forward(const ForwardCall& call) override {
    ATTND_RETURN_IF_ERROR(Enter());
    if (IsBand(call)) return Flush(band::Solve(call, parts_.queue));
    return Flush(parts_.softmax.Solve(softmax::ProblemOf(call), parts_.queue));
  }

  absl::Status Step(const StepCall& call) override {
    ATTND_RETURN_IF_ERROR(Enter());
    return Flush(parts_.softmax.Step(call, parts_.queue));
  }

  absl::Status Backward(const BackwardCall& call) override {
    ATTND_RETURN_IF_ERROR(Enter());
    if (IsBand(call)) return Flush(band::Solve(call, parts_.queue));
    if (std::holds_alternative<VideoSparse>(call.forward.op.kind)) {
      return softmax::VideoSparseBackward(
          *this, call, LaunchQueue::kSlotBytes,
          std::bind_front(&SoftmaxRunner::RunSteps, std::ref(parts_.queue)));
    }
    return Flush(parts_.softmax.SolveBackward(softmax::ProblemOf(call), parts_.queue));
  }

  // A scan is cut to fit the scratch memory, or needs none.
  absl::Status Admit(const ScanCall& /*call*/) const override { return absl::OkStatus(); }
  absl::StatusOr<int64_t> WorkspaceBytes(const ScanBackwardCall& call) const override {
    return parts_.scans.WorkspaceBytes(recurrent::ProblemOf(call));
  }

  absl::Status Scan(const ScanCall& call) override {
    ATTND_RETURN_IF_ERROR(Enter());
    return Flush(parts_.scans.Forward(recurrent::ProblemOf(call), parts_.queue));
  }

  absl::Status Backward(const ScanBackwardCall& call) override {
    ATTND_RETURN_IF_ERROR(Enter());
    return Flush(parts_.scans.Backward(recurrent::ProblemOf(call), call.workspace, parts_.queue));
  }

 private:
  absl::Status Enter() const { return SelectGpu(parts_.index); }

  cudaStream_t StreamOf(Lane lane) const {
    return lane == Lane::kCompute ? compute_ : parts_.lanes[static_cast<int>(lane)].get();
  }

  template <typename Call>
  bool IsBand(const Call& call) const {
    return parts_.softmax.path() != CodePath::kPlain && band::Serves(call);
  }

  // Flushes even after a refusal, so that the next call does not inherit this one's launches.
  absl::Status Flush(absl::Status queued) {
    ATTND_RETURN_IF_ERROR(parts_.queue.Flush());
    return queued;
  }

  Parts parts_;
  cudaStream_t compute_ = parts_.lanes[static_cast<int>(Lane::kCompute)].get();
};

const char* NameOf(CodePath path) {
  if (path == CodePath::kBest) return "hopper";
  return path == CodePath::kPortable ? "portable" : "plain";
}

bool HasGpuDeviceFiles() {
  glob_t found{};
  const bool any = glob("/dev/nvidia[0-9]*", 0, nullptr, &found) == 0;
  globfree(&found);
  return any;
}

absl::StatusOr<cudaDeviceProp> FindGpu(int index) {
  int count = 0;
  if (const cudaError_t error = cudaGetDeviceCount(&count); error != cudaSuccess) {
    // A missing driver and an old one give the same error, but only the second has a version.
    int version = 0;
    const bool has_driver = cudaDriverGetVersion(&version) == cudaSuccess && version > 0 &&
                            error != cudaErrorStubLibrary;
    return FailedSearch{.error = TextOf(error),
                        .driver_answered = has_driver && error != cudaErrorNoDevice,
                        .has_driver = has_driver,
                        .has_device_files = HasGpuDeviceFiles(),
                        .visible_devices = std::getenv("CUDA_VISIBLE_DEVICES"),
                        .cuda_major = CUDART_VERSION / 1000}
        .ToStatus();
  }
  if (index >= count) {
    return absl::FailedPreconditionError(
        absl::StrCat("There is no cuda:", index, "; the number of GPUs here is ", count, "."));
  }
  cudaDeviceProp gpu{};
  ATTND_RETURN_IF_ERROR(Check(cudaGetDeviceProperties(&gpu, index), "describing the GPU"));
  if (gpu.major < kOldestMajor) {
    return absl::InternalError(absl::StrCat(
        "cuda:", index, ", ", gpu.name, ", has compute capability ", gpu.major, ".", gpu.minor,
        ", but ", kOldestMajor, ".0 is the least that attnd runs on. Use the device cpu."));
  }
  return gpu;
}

}  // namespace

void* CurrentContext() {
  CUcontext context = nullptr;
  ATTND_CALL_DRIVER(cuCtxGetCurrent, &context);
  return context;
}

void SetCurrentContext(void* context) {
  ATTND_CALL_DRIVER(cuCtxSetCurrent, static_cast<CUcontext>(context));
}

int RelaxCaptureMode() {
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  // Before the driver has started this fails, and the mode is still the default.
  const bool is_set = ATTND_CALL_DRIVER(cuThreadExchangeStreamCaptureMode, &mode) == CUDA_SUCCESS;
  return is_set ? mode : CU_STREAM_CAPTURE_MODE_GLOBAL;
}

void SetCaptureMode(int mode) {
  auto wanted = static_cast<CUstreamCaptureMode>(mode);
  ATTND_CALL_DRIVER(cuThreadExchangeStreamCaptureMode, &wanted);
}

absl::StatusOr<std::unique_ptr<Backend>> Open(int index, const BackendOptions& options) {
  ATTND_ASSIGN_OR_RETURN(const cudaDeviceProp gpu, FindGpu(index));
  ATTND_RETURN_IF_ERROR(SelectGpu(index));
  const bool is_hopper = gpu.major == kHopperMajor;
  const CodePath path =
      options.code_path == CodePath::kBest && !is_hopper ? CodePath::kPortable : options.code_path;

  std::vector<StreamHandle> lanes;
  for (int lane = 0; lane < kLanes; ++lane) {
    ATTND_ASSIGN_OR_RETURN(StreamHandle stream, MakeStream());
    lanes.push_back(std::move(stream));
  }
  // Code built for sm_80, which any later GPU may be running, can't wait for the kernel before it.
  const Chain chain{.stream = lanes[static_cast<int>(Lane::kCompute)].get(),
                    .may_overlap = is_hopper && kBuiltForHopper};
  ATTND_ASSIGN_OR_RETURN(LaunchQueue queue, LaunchQueue::Create(chain));
  ATTND_ASSIGN_OR_RETURN(Memory scratch,
                         AllocateMemory(MemoryKind::kDevice, options.scratch_bytes));
  ATTND_ASSIGN_OR_RETURN(Memory counters,
                         AllocateMemory(MemoryKind::kDevice, sizeof(hopper::Counters)));
  ATTND_RETURN_IF_ERROR(
      Check(cudaMemsetAsync(counters.get(), 0, sizeof(hopper::Counters), chain.stream),
            "clearing memory"));
  const SoftmaxRunner softmax(path, gpu.multiProcessorCount,
                              absl::MakeSpan(scratch.get(), options.scratch_bytes),
                              reinterpret_cast<hopper::Counters*>(counters.get()));
  // On Hopper the portable path keeps to what any GPU has, so that it tests what those would run.
  const size_t shared_bytes =
      is_hopper && path == CodePath::kPortable ? kPortableSharedBytes : gpu.sharedMemPerBlockOptin;
  const chunked::Runner chunked({.hopper = path == CodePath::kBest,
                                 .shared_bytes = static_cast<int32_t>(shared_bytes),
                                 .multiprocessors = gpu.multiProcessorCount},
                                absl::MakeSpan(scratch.get(), options.scratch_bytes));
  auto backend = std::make_unique<CudaBackend>(CudaBackend::Parts{
      .index = index,
      .info = {.device = absl::StrCat("cuda:", index),
               .name = gpu.name,
               .code_path = NameOf(path),
               .is_gpu = true,
               .uuid = absl::BytesToHexString({gpu.uuid.bytes, sizeof(gpu.uuid.bytes)}),
               // A GPU that can't share says so when a buffer is made.
               .page_bytes = SharedPageBytes(index).value_or(1),
               .index = index,
               .memory_bytes = static_cast<int64_t>(gpu.totalGlobalMem)},
      .lanes = std::move(lanes),
      .scratch = std::move(scratch),
      .counters = std::move(counters),
      .queue = std::move(queue),
      .softmax = softmax,
      .scans = ScanRunner(path, gpu.multiProcessorCount, chunked)});
  if (const absl::Status status = CheckThatItComputes(*backend); !status.ok()) {
    return absl::Status(
        status.code(),
        absl::StrCat("cuda:", index, ", ", gpu.name, " of compute capability ", gpu.major, ".",
                     gpu.minor, ", can't run this build's kernels. ", status.message(),
                     " Check the driver and ATTND_CUDA_ARCHITECTURES, or use the device cpu."));
  }
  return backend;
}

}  // namespace attnd::cuda
