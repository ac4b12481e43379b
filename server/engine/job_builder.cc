#include "server/engine/job_builder.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_format.h"
#include "common/bytes.h"
#include "common/error_info.h"
#include "kernels/check/refuse.h"
#include "kernels/status_macros.h"

namespace attnd {
namespace {

// Beyond this a job is long: it takes a GPU several times as long as a decode step does.
constexpr double kShortJobMultiplyAdds = 1e10;

bool IsAligned(const std::byte* data) {
  return reinterpret_cast<uintptr_t>(data) % kTensorAlignment == 0;
}

// Not so the kernels of scans and of narrow neighborhoods, whose loads are on their critical path.
bool FollowsStrides(const Job& job) {
  const CheckedStep* step = job.step();
  const Operator& op = step != nullptr
                           ? step->op
                           : std::visit([](const auto& call) -> const Operator& { return call.op; },
                                        std::get<StatelessWork>(job.work).call);
  return !IsRecurrent(op) && !std::holds_alternative<Neighborhood>(op.kind);
}

}  // namespace

int64_t BytesOf(const TensorType& type) {
  int64_t bytes = SizeOf(type.dtype);
  for (const int64_t extent : type.shape) bytes *= extent;
  return bytes;
}

void JobBuilder::Bring(TensorId id, const std::optional<TensorView>& tensor) {
  if (!tensor) return;
  Operand& operand = prepared_.job.operand(id);
  operand = {.route = Route::kIn, .bytes = BytesOf({tensor->dtype, tensor->shape})};
  if (tensor->buffer) {
    status_.Update(Locate(id, {tensor->dtype, tensor->shape}, *tensor->buffer));
  } else {
    operand.from = CordOf(*tensor);
  }
}

void JobBuilder::Return(TensorId id, const TensorType& type) {
  prepared_.job.operand(id) = {.route = Route::kOut, .bytes = BytesOf(type)};
  const std::optional<BufferRange>& range = into_.*ResultFieldOf(id).destination;
  if (range) status_.Update(Locate(id, type, *range));
  prepared_.results.push_back({id, {.dtype = type.dtype, .shape = type.shape, .buffer = range}});
}

void JobBuilder::KeepOnDevice(TensorId id, int64_t bytes) {
  prepared_.job.operand(id) = {.route = Route::kDeviceOnly, .bytes = bytes};
}

absl::StatusOr<PreparedJob> JobBuilder::Finish(std::variant<StatelessWork, CheckedStep> work,
                                               double multiply_adds) && {
  ATTND_RETURN_IF_ERROR(status_);
  ATTND_RETURN_IF_ERROR(CheckDestinations());
  if (multiply_adds > context_.most_multiply_adds) {
    return WithErrorInfo(
        absl::ResourceExhaustedError(absl::StrFormat(
            "The call takes up to %.3g multiply-adds, over the limit of %.3g, and would keep all "
            "others waiting. Split it by batch, heads or steps, or raise --max-call-work.",
            multiply_adds, context_.most_multiply_adds)),
        {.reason = "TOO_MUCH_WORK"});
  }
  Job& job = prepared_.job;
  job.work = std::move(work);
  if (loan_ != nullptr && !FollowsStrides(job) &&
      std::ranges::any_of(job.payload, &Operand::strides)) {
    return Refuse("This operator's tensors must be dense and row-major. Make contiguous copies.");
  }
  if (loan_ != nullptr) job.stream = loan_->stream;
  for (const Operand& operand : job.payload) job.bytes += operand.bytes;
  job.is_long = job.bytes > context_.most_short_bytes || multiply_adds > kShortJobMultiplyAdds;
  if (job.is_long || loan_ != nullptr) UseBuffersInPlace();
  return std::move(prepared_);
}

absl::Status JobBuilder::LocateInLoan(TensorId id, const TensorType& type, int64_t index) {
  if (index < 0 || index >= std::ssize(loan_->tensors) ||
      loan_->tensors[index].type.dtype != type.dtype ||
      loan_->tensors[index].type.shape != type.shape) {
    return Refuse(NameOf(id), " must be ", DTypeName(type.dtype), " ", ShapeString(type.shape),
                  ".");
  }
  const Loan::Tensor& lent = loan_->tensors[index];
  Operand& operand = prepared_.job.operand(id);
  operand.in_buffer = lent.data;
  spans_[IndexOf(id)] = lent.span;
  if (!lent.strides.is_default()) {
    if (!IsAligned(lent.data))
      return Refuse(NameOf(id), " has strides, so its address must be a multiple of ",
                    kTensorAlignment, ".");
    operand.strides = &lent.strides;
  }
  kernels_reach_[IndexOf(id)] = true;
  return absl::OkStatus();
}

absl::Status JobBuilder::Locate(TensorId id, const TensorType& type, const BufferRange& range) {
  if (loan_ != nullptr && range.buffer_id.empty()) return LocateInLoan(id, type, range.offset);
  ATTND_ASSIGN_OR_RETURN(BufferLease lease, context_.buffers.Lease(range.buffer_id));
  const BufferState& buffer = prepared_.job.buffers.emplace_back(std::move(lease)).get();
  Operand& operand = prepared_.job.operand(id);
  const std::string name = absl::StrCat(operand.route == Route::kOut ? "into." : "", NameOf(id));
  ATTND_ASSIGN_OR_RETURN(operand.in_buffer, buffer.At(name, range.offset, operand.bytes));
  spans_[IndexOf(id)] = operand.bytes;
  kernels_reach_[IndexOf(id)] =
      buffer.kind == MemoryKind::kDevice || !context_.backend.info().is_gpu;
  return absl::OkStatus();
}

absl::Status JobBuilder::CheckDestinations() const {
  for (const ResultField& field : kResultFields) {
    if (into_.*field.destination && !prepared_.job.returns(field.id)) {
      return Refuse("into.", field.name, " is set, but this call returns no ", field.name, ".");
    }
  }
  for (const WantedResult& result : prepared_.results) {
    if (const std::optional<TensorId> other = Overlap(result.id, Route::kOut)) {
      return Refuse("into.", NameOf(result.id), ", which takes ",
                    prepared_.job.operand(result.id).bytes, " bytes, overlaps into.",
                    NameOf(*other), ". Give each result a range of its own.");
    }
  }
  return absl::OkStatus();
}

std::optional<TensorId> JobBuilder::Overlap(TensorId id, Route route) const {
  const Operand& own = prepared_.job.operand(id);
  if (own.in_buffer == nullptr) return std::nullopt;
  for (size_t index = 0; index < kDeviceTensors; ++index) {
    const Operand& other = prepared_.job.payload[index];
    if (&other == &own || other.route != route || other.in_buffer == nullptr) continue;
    if (std::max(own.in_buffer, other.in_buffer) <
        std::min(own.in_buffer + spans_[IndexOf(id)], other.in_buffer + spans_[index])) {
      return static_cast<TensorId>(index);
    }
  }
  return std::nullopt;
}

void JobBuilder::UseBuffersInPlace() {
  for (size_t index = 0; index < kDeviceTensors; ++index) {
    const auto id = static_cast<TensorId>(index);
    Operand& operand = prepared_.job.operand(id);
    if (!kernels_reach_[index]) continue;
    // Kernels index by what a block map holds, and a client could change it under them.
    operand.in_place = id != TensorId::kBlockMap && IsAligned(operand.in_buffer) &&
                       !(operand.route == Route::kOut && Overlap(id, Route::kIn));
    if (operand.in_place) prepared_.job.bytes -= operand.bytes;
  }
}

}  // namespace attnd
