#include "server/engine/job_builder.h"

#include <algorithm>
#include <cstring>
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

const ResultField& ResultFieldOf(Part part) {
  return *std::ranges::find_if(kResultFields, [part](const ResultField& field) {
    return std::strcmp(field.name, NameOf(part)) == 0;
  });
}

}  // namespace

int64_t BytesOf(const TensorType& type) {
  int64_t bytes = SizeOf(type.dtype);
  for (const int64_t extent : type.shape) bytes *= extent;
  return bytes;
}

void JobBuilder::Bring(Part part, const std::optional<TensorView>& tensor) {
  if (!tensor) return;
  Operand& operand = prepared_.job.operand(part);
  operand = {.route = Route::kIn, .bytes = BytesOf({tensor->dtype, tensor->shape})};
  if (tensor->buffer) {
    status_.Update(Locate(part, {tensor->dtype, tensor->shape}, *tensor->buffer));
  } else {
    operand.from = CordOf(*tensor);
  }
}

void JobBuilder::Return(Part part, const TensorType& type) {
  prepared_.job.operand(part) = {.route = Route::kOut, .bytes = BytesOf(type)};
  const ResultField& field = ResultFieldOf(part);
  const std::optional<BufferRange>& range = into_.*field.destination;
  if (range) status_.Update(Locate(part, type, *range));
  prepared_.results.push_back(
      {part, field, {.dtype = type.dtype, .shape = type.shape, .buffer = range}});
}

void JobBuilder::KeepOnDevice(Part part, int64_t bytes) {
  prepared_.job.operand(part) = {.route = Route::kDeviceOnly, .bytes = bytes};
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
  if (loan_ != nullptr) job.stream = loan_->stream;
  for (const Operand& operand : job.payload) job.bytes += operand.bytes;
  job.is_long = job.bytes > context_.most_short_bytes || multiply_adds > kShortJobMultiplyAdds;
  if (job.is_long) UseBuffersInPlace();
  return std::move(prepared_);
}

absl::Status JobBuilder::LocateInLoan(Part part, const TensorType& type, int64_t index) {
  if (index < 0 || index >= std::ssize(loan_->tensors) ||
      loan_->tensors[index].type.dtype != type.dtype ||
      loan_->tensors[index].type.shape != type.shape) {
    return Refuse(NameOf(part), " must be ", DTypeName(type.dtype), " ", ShapeString(type.shape),
                  ".");
  }
  prepared_.job.operand(part).in_buffer = loan_->tensors[index].data;
  kernels_reach_[static_cast<size_t>(part)] = true;
  return absl::OkStatus();
}

absl::Status JobBuilder::Locate(Part part, const TensorType& type, const BufferRange& range) {
  if (loan_ != nullptr && range.buffer_id.empty()) return LocateInLoan(part, type, range.offset);
  ATTND_ASSIGN_OR_RETURN(BufferLease lease, context_.buffers.Lease(range.buffer_id));
  const BufferState& buffer = prepared_.job.buffers.emplace_back(std::move(lease)).get();
  Operand& operand = prepared_.job.operand(part);
  const std::string name = absl::StrCat(operand.route == Route::kOut ? "into." : "", NameOf(part));
  ATTND_ASSIGN_OR_RETURN(operand.in_buffer, buffer.At(name, range.offset, operand.bytes));
  kernels_reach_[static_cast<size_t>(part)] =
      buffer.kind == MemoryKind::kDevice || !context_.backend.info().is_gpu;
  return absl::OkStatus();
}

absl::Status JobBuilder::CheckDestinations() const {
  const std::vector<WantedResult>& results = prepared_.results;
  for (const ResultField& field : kResultFields) {
    const auto is_it = [&field](const WantedResult& result) { return &result.field == &field; };
    if (into_.*field.destination && std::ranges::none_of(results, is_it)) {
      return Refuse("into.", field.name, " is set, but this call returns no ", field.name, ".");
    }
  }
  for (const WantedResult& result : results) {
    if (const std::optional<Part> other = Overlap(result.part, Route::kOut)) {
      return Refuse("into.", result.field.name, ", which takes ",
                    prepared_.job.operand(result.part).bytes, " bytes, overlaps into.",
                    NameOf(*other), ". Give each result a range of its own.");
    }
  }
  return absl::OkStatus();
}

std::optional<Part> JobBuilder::Overlap(Part part, Route route) const {
  const Operand& own = prepared_.job.operand(part);
  if (own.in_buffer == nullptr) return std::nullopt;
  for (size_t index = 0; index < kParts; ++index) {
    const Operand& other = prepared_.job.payload[index];
    if (&other == &own || other.route != route || other.in_buffer == nullptr) continue;
    if (std::max(own.in_buffer, other.in_buffer) <
        std::min(own.in_buffer + own.bytes, other.in_buffer + other.bytes)) {
      return static_cast<Part>(index);
    }
  }
  return std::nullopt;
}

void JobBuilder::UseBuffersInPlace() {
  for (size_t index = 0; index < kParts; ++index) {
    const auto part = static_cast<Part>(index);
    Operand& operand = prepared_.job.operand(part);
    // Kernels index by what a block map holds, and a client could change it under them.
    operand.in_place = kernels_reach_[index] && part != Part::kBlockMap &&
                       reinterpret_cast<uintptr_t>(operand.in_buffer) % kTensorAlignment == 0 &&
                       !(operand.route == Route::kOut && Overlap(part, Route::kIn));
    if (operand.in_place) prepared_.job.bytes -= operand.bytes;
  }
}

}  // namespace attnd
