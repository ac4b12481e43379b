#include "client/cli/bench.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <random>
#include <thread>
#include <utility>

#include "absl/strings/str_format.h"
#include "absl/synchronization/mutex.h"
#include "client/cli/gpu_turn.h"
#include "client/cli/run.h"
#include "client/cpp/client.h"
#include "common/text.h"
#include "kernels/check.h"
#include "kernels/check/refuse.h"
#include "kernels/convert.h"
#include "kernels/status_macros.h"
#include "proto/wire/kinds.h"
#include "proto/wire/tensor.h"

namespace attnd::cli {
namespace {

using BenchClock = std::chrono::steady_clock;

struct Load {
  const char* name;
  const char* op;
  int32_t cached;
  int32_t tokens;
  int32_t heads;
  int32_t kv_heads;
  int32_t dim;
};

// A layer of an 8B language model, and one of Wan 1.3B at the last chunk of a video.
constexpr std::array<Load, 3> kLoads = {{
    {"decode", R"({"dense": {"causal": true}})", 4096, 1, 32, 8, 128},
    {"prefill", R"({"dense": {"causal": true}})", 0, 2048, 32, 8, 128},
    {"video", R"({"dense": {}})", 27648, 4608, 12, 12, 128},
}};

// If attnctl is killed outright, what it made lasts no longer than this.
constexpr absl::Duration kBenchTtl = absl::Minutes(10);
constexpr double kLongestBench = 3600;
// The history is stored in steps of about this size, so that many clients' fit in the server at
// once.
constexpr int64_t kHistoryStepBytes = 2 * kMiB;
constexpr int64_t kLargestBenchTensor = 16 * kGiB;

double Since(BenchClock::time_point start) {
  return std::chrono::duration<double>(BenchClock::now() - start).count();
}

absl::Status FillDefaults(BenchOptions& options) {
  const auto* load = std::ranges::find(kLoads, options.load, &Load::name);
  if (load == kLoads.end()) {
    return Refuse(Quoted(options.load), " is not a load. Choose decode, prefill or video.");
  }
  if (!(options.seconds > 0 && options.warmup_seconds >= 0 &&
        options.seconds + options.warmup_seconds <= kLongestBench)) {
    return Refuse("--seconds must be above 0, --warmup at least 0, and their sum at most ",
                  kLongestBench, ".");
  }
  options.op = options.op.value_or(load->op);
  options.cached = options.cached.value_or(load->cached);
  options.tokens = options.tokens.value_or(load->tokens);
  options.kv_heads = options.kv_heads.value_or(options.heads.value_or(load->kv_heads));
  options.heads = options.heads.value_or(load->heads);
  options.dim = options.dim.value_or(load->dim);
  return absl::OkStatus();
}

// A million normal values, over and over. Zeros would draw less power, and so run faster.
absl::StatusOr<HostTensor> NormalTensor(const Shape& shape, std::mt19937& random) {
  ATTND_ASSIGN_OR_RETURN(const int64_t bytes, TensorBytes("A step", DType::kBFloat16, shape));
  if (bytes > kLargestBenchTensor) return Refuse("A tensor would take ", FormatBytes(bytes), ".");
  std::vector<float> values(std::min<int64_t>(bytes / 2, 1'000'003));
  std::normal_distribution<float> normal;
  for (float& value : values) value = normal(random);
  std::string period(2 * values.size(), '\0');
  FromFloats(values.data(), std::ssize(values), DType::kBFloat16, AsWritableBytes(period).data());
  HostTensor tensor{DType::kBFloat16, shape};
  while (std::ssize(tensor.bytes) < bytes)
    tensor.bytes.append(period, 0, bytes - tensor.bytes.size());
  return tensor;
}

// What all the clients send.
struct Workload {
  static absl::StatusOr<Workload> Of(const BenchOptions& options) {
    const Geometry g{DType::kBFloat16, *options.heads, *options.kv_heads, *options.dim,
                     *options.dim};
    ATTND_RETURN_IF_ERROR(CheckGeometry(g));
    Workload work;
    ATTND_ASSIGN_OR_RETURN(*work.layer.mutable_op(), ParseOperator(*options.op));
    if (wire::HasState(work.layer.op())) return Refuse("--op must be a softmax operator.");
    wire::PutGeometry(g, work.layer);
    // In whole steps, which is what a layer of frames needs.
    const int64_t step_bytes = 2 * g.Bytes(*options.tokens, g.kv_heads * g.key_dim);
    const int64_t stored = *options.tokens * std::max<int64_t>(kHistoryStepBytes / step_bytes, 1);
    std::mt19937 random;
    ATTND_ASSIGN_OR_RETURN(work.q,
                           NormalTensor({1, *options.tokens, g.query_heads, g.key_dim}, random));
    ATTND_ASSIGN_OR_RETURN(work.k, NormalTensor({1, stored, g.kv_heads, g.key_dim}, random));
    ATTND_ASSIGN_OR_RETURN(work.v, NormalTensor({1, stored, g.kv_heads, g.key_dim}, random));
    return work;
  }

  StepInputs Store(int64_t tokens) const {
    const auto first = [tokens](const HostTensor& tensor) {
      TensorView view = tensor.view();
      view.bytes =
          view.bytes.first(view.bytes.size() / std::exchange(view.shape[1], tokens) * tokens);
      return view;
    };
    return {.k = first(k), .v = first(v)};
  }

  StepInputs Step() const {
    StepInputs step = Store(q.shape[1]);
    step.q = q.view();
    return step;
  }

  int64_t step_bytes() const { return 2 * std::ssize(q.bytes) + 2 * std::ssize(Step().k->bytes); }

  v1::LayerSpec layer;
  HostTensor q;
  HostTensor k;
  HostTensor v;
};

// One client, with its own connections and session.
class Stepper {
 public:
  static absl::StatusOr<Stepper> Start(const BenchOptions& options, const Workload& work) {
    ATTND_ASSIGN_OR_RETURN(const Client client,
                           Client::Connect(options.address, {.retry = absl::ZeroDuration(),
                                                             .fastest = options.fastest}));
    ATTND_ASSIGN_OR_RETURN(Session session, client.CreateSession({work.layer}, kBenchTtl));
    Stepper stepper(std::move(session), work.Step());
    while (const int64_t missing = *options.cached - stepper.session_.length(0)) {
      if (options.interrupted()) return absl::CancelledError("Interrupted.");
      const StepInputs history = work.Store(std::min(missing, work.k.shape[1]));
      ATTND_RETURN_IF_ERROR(stepper.session_.Append(0, history).status());
    }
    if (options.residence != Residence::kOrdinary) {
      ATTND_RETURN_IF_ERROR(stepper.MoveToMapping(client, options.residence, work.step_bytes()));
    }
    ATTND_RETURN_IF_ERROR(stepper.session_.Append(0, stepper.inputs_).status());
    return stepper;
  }

  absl::StatusOr<AttentionResult> Step() {
    if (turn_) ATTND_RETURN_IF_ERROR(turn_->Take());
    return session_.Replace(0, inputs_);
  }

 private:
  Stepper(Session session, StepInputs inputs)
      : session_(std::move(session)), inputs_(std::move(inputs)) {}

  absl::Status MoveToMapping(const Client& client, Residence residence, int64_t bytes) {
    constexpr int kGpu = 0;
    const auto gpu = residence == Residence::kMappedGpu ? std::optional(kGpu) : std::nullopt;
    ATTND_ASSIGN_OR_RETURN(buffer_,
                           client.MapBuffer(bytes, gpu, {kBenchTtl, ReplicaOf(session_.id())}));
    int64_t end = 0;
    for (std::optional<TensorView>* tensor : {&inputs_.q, &inputs_.k, &inputs_.v}) {
      const int64_t offset = std::exchange(end, end + std::ssize((*tensor)->bytes));
      ATTND_ASSIGN_OR_RETURN(*tensor, buffer_->Put(**tensor, offset));
    }
    inputs_.into.out = buffer_->At(end);
    if (buffer_->path() == Path::kCudaIpc) {
      ATTND_ASSIGN_OR_RETURN(turn_, GpuTurn::On(kGpu));
    }
    return absl::OkStatus();
  }

  Session session_;
  StepInputs inputs_;
  std::optional<Buffer> buffer_;
  std::optional<GpuTurn> turn_;
};

// The clients' threads, and the clock that they share.
class Race {
 public:
  Race(const Workload& work, BenchResult& result)
      : work_(work), options_(result.options), result_(result), running_(options_.concurrency) {}

  absl::Status Run() {
    std::vector<std::jthread> threads;
    threads.reserve(options_.concurrency);
    for (int i = 0; i < options_.concurrency; ++i) threads.emplace_back([this] { RunClient(); });
    const absl::MutexLock lock(&mutex_);
    const auto ended = [this] { return running_ == 0; };
    do {
      options_.show_progress(Progress());
    } while (!mutex_.AwaitWithTimeout(absl::Condition(&ended), absl::Milliseconds(250)));
    return status_;
  }

 private:
  std::string Progress() const {
    if (ready_ < options_.concurrency) {
      return absl::StrFormat("filling sessions: %d of %d", ready_, options_.concurrency);
    }
    const double seconds = Since(start_) - options_.warmup_seconds;
    if (seconds <= 0) return "warming up";
    return absl::StrFormat("%.1f of %g s, %.0f steps/s", seconds, options_.seconds,
                           static_cast<double>(steps_) / seconds);
  }

  void RunClient() {
    absl::StatusOr<Stepper> stepper = Stepper::Start(options_, work_);
    const auto all_are_ready = [this] { return ready_ == options_.concurrency; };
    {
      const absl::MutexLock lock(&mutex_);
      Note(stepper.status());
      ++ready_;
      start_ = BenchClock::now();
      mutex_.Await(absl::Condition(&all_are_ready));
    }
    std::vector<BenchStep> steps;
    Path slowest = Path::kCudaIpc;
    const absl::Status status = failed_ ? absl::OkStatus() : StepOn(*stepper, steps, slowest);
    const double seconds = Since(start_) - options_.warmup_seconds;

    const absl::MutexLock lock(&mutex_);
    Note(status);
    result_.steps.insert(result_.steps.end(), steps.begin(), steps.end());
    result_.path = std::min(result_.path, slowest);
    result_.seconds = std::max(result_.seconds, seconds);
    --running_;
  }

  // Keeps the steps that end after the warm-up.
  absl::Status StepOn(Stepper& stepper, std::vector<BenchStep>& steps, Path& slowest) {
    for (double seconds = 0; seconds < options_.seconds && !failed_;) {
      if (options_.interrupted()) return absl::CancelledError("Interrupted.");
      const BenchClock::time_point sent = BenchClock::now();
      ATTND_ASSIGN_OR_RETURN(const AttentionResult result, stepper.Step());
      const double round_trip = Since(sent);
      seconds = Since(start_) - options_.warmup_seconds;
      if (seconds <= 0) continue;
      steps.push_back({round_trip, result.times});
      slowest = std::min(slowest, result.path);
      ++steps_;
    }
    return absl::OkStatus();
  }

  void Note(const absl::Status& status) {
    status_.Update(status);
    failed_ = !status_.ok();
  }

  const Workload& work_;
  const BenchOptions& options_;
  std::atomic<int64_t> steps_ = 0;
  std::atomic<bool> failed_ = false;

  absl::Mutex mutex_;  // Guards the rest, but `start_` only until all are ready.
  BenchResult& result_;
  absl::Status status_;
  int ready_ = 0;
  int running_;
  BenchClock::time_point start_;
};

}  // namespace

absl::StatusOr<BenchResult> Bench(BenchOptions options) {
  ATTND_RETURN_IF_ERROR(FillDefaults(options));
  ATTND_ASSIGN_OR_RETURN(const Workload work, Workload::Of(options));
  ATTND_ASSIGN_OR_RETURN(const Client client,
                         Client::Connect(options.address, {.retry = absl::ZeroDuration(),
                                                           .fastest = options.fastest}));
  ATTND_ASSIGN_OR_RETURN(const v1::GetServerInfoResponse info, client.GetServerInfo());
  BenchResult result{.options = std::move(options),
                     .device = info.device_name(),
                     .path = Path::kCudaIpc,
                     .step_bytes = work.step_bytes()};
  ATTND_RETURN_IF_ERROR(Race(work, result).Run());
  return result;
}

}  // namespace attnd::cli
