#include "server/engine/dispatcher.h"

#include <cstddef>
#include <iterator>
#include <memory>
#include <utility>
#include <vector>

#include "absl/synchronization/notification.h"
#include "kernels/status_macros.h"
#include "server/engine/launch.h"

namespace attnd {
namespace {

constexpr absl::Duration kAbandonmentCheck = absl::Milliseconds(10);

}  // namespace

// A job while its caller waits. It lives on the caller's stack, so no other thread may touch it
// once it has been answered.
struct Dispatcher::Ticket : Job {
  Ticket(Job job, const IsAbandoned& abandoned) : Job(std::move(job)), is_abandoned(abandoned) {}

  static Ticket& Of(Job* job) { return *static_cast<Ticket*>(job); }

  void Refuse(const absl::Status& why) {
    times = why;
    answered.Notify();
  }

  const IsAbandoned& is_abandoned;
  SoloSlot* solo_slot = nullptr;
  absl::Time queued;

  // The answer is a batch for this caller to finish, or else the times.
  absl::Notification answered;
  std::optional<Batch> batch;
  absl::StatusOr<StageTimes> times;
};

Dispatcher::Dispatcher(Backend& backend, SessionStore& store, absl::Span<std::byte> pool,
                       Mover& mover, Reservation reservation, Clock clock, EngineHooks hooks)
    : backend_(backend),
      store_(store),
      pool_(pool),
      mover_(mover),
      reservation_(std::move(reservation)),
      solo_slots_(std::move(reservation_.solo_slots)),
      oversize_slots_(std::move(reservation_.oversize_slots)),
      clock_(std::move(clock)),
      hooks_(std::move(hooks)),
      scheduler_(reservation_.batch_slot_bytes) {
  for (const auto& slot : reservation_.batch_slots) free_batch_slots_.push_back(slot.get());
  driver_ = std::thread(&Dispatcher::Drive, this);
}

Dispatcher::~Dispatcher() {
  Close(absl::UnavailableError("The engine was destroyed."));
  driver_.join();
}

absl::StatusOr<StageTimes> Dispatcher::Run(Job job, const IsAbandoned& is_abandoned) {
  Ticket ticket(std::move(job), is_abandoned);
  ticket.queued = clock_();
  return ticket.is_long ? RunLong(ticket) : RunShort(ticket);
}

absl::StatusOr<StageTimes> Dispatcher::RunShort(Ticket& ticket) {
  {
    const absl::MutexLock lock(&mutex_);
    if (!closed_.ok()) return closed_;
    scheduler_.Push(&ticket);
  }
  return Compute(ticket);
}

absl::StatusOr<StageTimes> Dispatcher::RunLong(Ticket& ticket) {
  Lender<SoloSlot>& slots =
      ticket.bytes > reservation_.solo_slot_bytes ? oversize_slots_ : solo_slots_;
  int64_t place = 0;
  {
    // Slots go in the scheduler's order, or a job could hold one that its session's last step
    // needs.
    const absl::MutexLock lock(&mutex_);
    if (!closed_.ok()) return closed_;
    ticket.is_ready = false;
    scheduler_.Push(&ticket);
    place = slots.LineUp();
  }
  Lender<SoloSlot>::Loan slot;
  while (!(slot = slots.Await(place, kAbandonmentCheck))) {
    DropIfAbandoned(ticket);
    if (!ticket.answered.HasBeenNotified()) continue;
    slots.Leave(place);
    return ticket.times;
  }

  const absl::Time loading = clock_();
  if (const absl::Status loaded = slot->Load(ticket, mover_); !loaded.ok()) return Fault(loaded);
  const absl::Duration copy_in = clock_() - loading;
  {
    const absl::MutexLock lock(&mutex_);
    ticket.solo_slot = slot.get();
    ticket.queued += copy_in;
    ticket.is_ready = true;
  }
  ATTND_ASSIGN_OR_RETURN(StageTimes times, Compute(ticket));

  const absl::Time unloading = clock_();
  if (const absl::Status unloaded = slot->Unload(mover_); !unloaded.ok()) return Fault(unloaded);
  times.copy_in = absl::ToDoubleSeconds(copy_in);
  times.copy_out = absl::ToDoubleSeconds(clock_() - unloading);
  return times;
}

absl::StatusOr<StageTimes> Dispatcher::Compute(Ticket& ticket) {
  Nudge();
  while (!ticket.answered.WaitForNotificationWithTimeout(kAbandonmentCheck))
    DropIfAbandoned(ticket);
  if (ticket.batch) Finish(*ticket.batch);
  return ticket.times;
}

void Dispatcher::DropIfAbandoned(Ticket& ticket) {
  if (!ticket.is_abandoned || !ticket.is_abandoned()) return;
  const absl::MutexLock lock(&mutex_);
  if (!scheduler_.Withdraw(&ticket)) return;
  ticket.Refuse(
      absl::CancelledError("The call was cancelled, or ran out of time, while it waited."));
  WakeDriverIfNeeded();
}

absl::Status Dispatcher::AwaitLaunches() {
  const absl::MutexLock lock(&mutex_);
  const auto have_landed = [this, begun = batches_] {
    return running_.empty() || *running_.begin() >= begun;
  };
  mutex_.Await(absl::Condition(&have_landed));
  return fault_;
}

absl::Status Dispatcher::AwaitLaunch(int64_t number) {
  const absl::MutexLock lock(&mutex_);
  const auto have_landed = [this, number] {
    return running_.empty() || *running_.begin() > number;
  };
  mutex_.Await(absl::Condition(&have_landed));
  return fault_;
}

absl::StatusOr<std::set<int64_t>> Dispatcher::LaunchesUnderWay(size_t most) {
  const absl::MutexLock lock(&mutex_);
  const auto are_few = [this, most] { return running_.size() <= most; };
  mutex_.Await(absl::Condition(&are_few));
  ATTND_RETURN_IF_ERROR(fault_);
  return running_;
}

void Dispatcher::Close(const absl::Status& why) {
  const absl::MutexLock lock(&mutex_);
  closed_.Update(why);
  for (Job* job : scheduler_.TakeAll()) Ticket::Of(job).Refuse(closed_);
  changed_.Signal();
}

absl::Status Dispatcher::Fault(const absl::Status& cause) {
  absl::Status lost = DeviceFailed(absl::StatusCode::kInternal, cause);
  Close(DeviceFailed(absl::StatusCode::kUnavailable, cause));
  bool first = false;
  {
    const absl::MutexLock lock(&mutex_);
    first = fault_.ok();
    fault_.Update(lost);
  }
  if (first && hooks_.on_fault) hooks_.on_fault(lost);
  return lost;
}

bool Dispatcher::MayHaveShortJob() const {
  const absl::MutexLock lock(&mutex_);
  return free_batch_slots_.size() < reservation_.batch_slots.size();
}

int64_t Dispatcher::waiting() const {
  const absl::MutexLock lock(&mutex_);
  return scheduler_.waiting();
}

void Dispatcher::Drive() {
  for (;;) {
    std::optional<Batch> batch;
    {
      const absl::MutexLock lock(&mutex_);
      while (closed_.ok() && !(batch = NextBatch())) changed_.Wait(&mutex_);
    }
    if (!batch) return;
    Launch(*std::move(batch));
  }
}

void Dispatcher::Nudge() {
  std::optional<Batch> batch;
  {
    const absl::MutexLock lock(&mutex_);
    if (backend_.info().is_gpu) {
      batch = NextBatch();
    } else {
      WakeDriverIfNeeded();
    }
  }
  if (batch) Launch(*std::move(batch));
}

std::optional<Dispatcher::Batch> Dispatcher::NextBatch() {
  if (launching_) return std::nullopt;
  Batch batch{.jobs = scheduler_.NextBatch(
                  {.for_short = !free_batch_slots_.empty(), .for_long = !long_job_computes_})};
  if (batch.jobs.empty()) return std::nullopt;
  launching_ = true;
  batch.started = clock_();
  batch.number = *running_.insert(batches_++).first;
  for (const Job* job : batch.jobs) {
    if (job->step() == nullptr) continue;
    for (const SessionLease& lease : job->step()->layers.leases) {
      lease.get().last_launch = batch.number;
    }
  }
  batch.is_long = batch.jobs.front()->is_long;
  if (batch.is_long) {
    batch.slot = Ticket::Of(batch.jobs.front()).solo_slot;
    long_job_computes_ = true;
  } else {
    batch.slot = free_batch_slots_.back();
    free_batch_slots_.pop_back();
  }
  return batch;
}

void Dispatcher::Launch(Batch batch) {
  const absl::Status launched =
      batch.jobs.front()->step() != nullptr ? LaunchSteps(batch) : LaunchStateless(batch);
  if (!launched.ok()) {
    const absl::Status lost = Fault(launched);
    for (Job* job : std::exchange(batch.jobs, {})) Ticket::Of(job).Refuse(lost);
  }
  {
    const absl::MutexLock lock(&mutex_);
    launching_ = false;
    if (batch.jobs.empty()) Vacate(batch);
    WakeDriverIfNeeded();
  }
  if (batch.jobs.empty()) return;
  if (hooks_.on_batch) hooks_.on_batch(std::ssize(batch.jobs));
  Ticket& first = Ticket::Of(batch.jobs.front());
  first.batch = std::move(batch);
  first.answered.Notify();
}

absl::Status Dispatcher::LaunchStateless(Batch& batch) {
  auto& work = std::get<StatelessWork>(batch.jobs.front()->work);
  return batch.slot->Launch(batch.jobs, [&](const StagedTensors& tensors) {
    return QueueStateless(backend_, std::move(work), tensors);
  });
}

// The steps that the store refuses are answered here, and leave the batch.
absl::Status Dispatcher::LaunchSteps(Batch& batch) {
  const std::vector<Job*> jobs = std::exchange(batch.jobs, {});
  std::vector<const CheckedStep*> steps;
  steps.reserve(jobs.size());
  for (const Job* job : jobs) steps.push_back(job->step());

  const std::vector<absl::StatusOr<PlacedStep>> placed =
      store_.Place(steps, [this](const StepCall& step) { return backend_.Admit(step); });
  std::vector<const PlacedStep*> accepted;
  for (size_t i = 0; i < jobs.size(); ++i) {
    if (placed[i].ok()) {
      batch.jobs.push_back(jobs[i]);
      accepted.push_back(&*placed[i]);
    } else {
      Ticket::Of(jobs[i]).Refuse(placed[i].status());
    }
  }
  if (batch.jobs.empty()) return absl::OkStatus();
  return batch.slot->Launch(batch.jobs, [&](const StagedTensors& tensors) {
    return QueueSteps(backend_, *batch.jobs.front()->step(), accepted, pool_, tensors);
  });
}

void Dispatcher::Finish(const Batch& batch) {
  absl::StatusOr<StageTimes> times = batch.slot->Finish();
  if (!times.ok()) times = Fault(times.status());
  {
    const absl::MutexLock lock(&mutex_);
    Vacate(batch);
    WakeDriverIfNeeded();
  }
  // The lane is idle until the next long job is launched, and the driver takes a while to wake.
  if (batch.is_long) Nudge();
  for (Job* job : batch.jobs) {
    Ticket& ticket = Ticket::Of(job);
    if (times.ok()) times->queue = absl::ToDoubleSeconds(batch.started - ticket.queued);
    ticket.times = times;
    if (job != batch.jobs.front()) ticket.answered.Notify();
  }
}

void Dispatcher::Vacate(const Batch& batch) {
  running_.erase(batch.number);
  if (batch.is_long) {
    long_job_computes_ = false;
    scheduler_.NoteLongJobEnded();
  } else {
    free_batch_slots_.push_back(batch.slot);
  }
}

void Dispatcher::WakeDriverIfNeeded() {
  if (scheduler_.waiting() > 0 && !launching_) changed_.Signal();
}

}  // namespace attnd
