#include "server/engine/dispatcher.h"

#include <cstddef>
#include <iterator>
#include <memory>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/synchronization/notification.h"
#include "common/error_info.h"
#include "server/engine/launch.h"

namespace attnd {

// A job while its caller waits. It lives on the caller's stack, so no other thread may touch it
// once it has been answered.
struct Dispatcher::Ticket : Job {
  explicit Ticket(Job job) : Job(std::move(job)) {}

  static Ticket& Of(Job* job) { return *static_cast<Ticket*>(job); }

  void Refuse(const absl::Status& why) {
    flight = why;
    answered.Notify();
  }

  absl::Notification answered;
  absl::StatusOr<std::shared_ptr<Flight>> flight;
  size_t index = 0;  // Among the flight's jobs.
};

// A batch, for as long as it holds a slot. The driver and the batch's callers share it.
class Dispatcher::Flight {
 public:
  Flight(Dispatcher& dispatcher, std::vector<Job*> batch, Slot* its_slot, std::byte* area)
      : jobs(std::move(batch)),
        slot(its_slot),
        oversize_area(area),
        started(dispatcher.clock_()),
        dispatcher_(dispatcher) {}
  Flight(const Flight&) = delete;
  ~Flight() { dispatcher_.FreeSlot(slot, oversize_area != nullptr); }

  std::vector<Job*> jobs;
  Slot* const slot;
  std::byte* const oversize_area;
  const absl::Time started;
  absl::StatusOr<StageTimes> times;  // Set by Land.

 private:
  Dispatcher& dispatcher_;
};

Dispatcher::Dispatcher(Backend& backend, SessionStore& store, Reservation reservation, Clock clock,
                       EngineHooks hooks)
    : backend_(backend),
      store_(store),
      reservation_(std::move(reservation)),
      clock_(std::move(clock)),
      hooks_(std::move(hooks)),
      scheduler_(reservation_.slot_bytes) {
  for (const std::unique_ptr<Slot>& slot : reservation_.slots) free_slots_.push_back(slot.get());
  driver_ = std::thread(&Dispatcher::Drive, this);
}

Dispatcher::~Dispatcher() {
  Close(absl::UnavailableError("The engine was destroyed."));
  driver_.join();
}

absl::StatusOr<StageTimes> Dispatcher::Run(Job job) {
  const absl::Time queued = clock_();
  Ticket ticket(std::move(job));
  {
    const absl::MutexLock lock(&mutex_);
    if (!closed_.ok()) return closed_;
    scheduler_.Push(&ticket);
  }
  changed_.Signal();
  ticket.answered.WaitForNotification();
  if (!ticket.flight.ok()) return ticket.flight.status();

  Flight& flight = **ticket.flight;
  if (ticket.index == 0) Land(flight);
  if (!flight.times.ok()) return flight.times.status();
  flight.slot->Deliver(ticket.index);
  StageTimes times = *flight.times;
  times.queue = absl::ToDoubleSeconds(flight.started - queued);
  return times;
}

void Dispatcher::Close(const absl::Status& why) {
  const absl::MutexLock lock(&mutex_);
  closed_.Update(why);
  for (Job* job : scheduler_.TakeAll()) Ticket::Of(job).Refuse(closed_);
  changed_.Signal();
}

int64_t Dispatcher::waiting() const {
  const absl::MutexLock lock(&mutex_);
  return scheduler_.waiting();
}

void Dispatcher::Drive() {
  while (const std::shared_ptr<Flight> flight = NextFlight()) Launch(flight);
}

std::shared_ptr<Dispatcher::Flight> Dispatcher::NextFlight() {
  const absl::MutexLock lock(&mutex_);
  for (; closed_.ok(); changed_.Wait(&mutex_)) {
    if (free_slots_.empty()) continue;
    std::vector<Job*> batch = scheduler_.NextBatch(oversize_area_free_);
    if (batch.empty()) continue;

    Slot* slot = free_slots_.back();
    free_slots_.pop_back();
    std::byte* area = nullptr;
    if (batch.front()->bytes > reservation_.slot_bytes) {
      area = reservation_.oversize_area.get();
      oversize_area_free_ = false;
    }
    return std::make_shared<Flight>(*this, std::move(batch), slot, area);
  }
  return nullptr;
}

void Dispatcher::Launch(const std::shared_ptr<Flight>& flight) {
  std::vector<Job*>& jobs = flight->jobs;
  const absl::Status launched =
      jobs.front()->step() != nullptr ? LaunchSteps(*flight) : LaunchStateless(*flight);
  if (!launched.ok()) {
    const absl::Status lost = Fault(launched);
    for (Job* job : jobs) Ticket::Of(job).Refuse(lost);
    return;
  }
  if (jobs.empty()) return;
  if (hooks_.on_batch) hooks_.on_batch(std::ssize(jobs));
  for (size_t i = 0; i < jobs.size(); ++i) {
    Ticket::Of(jobs[i]).flight = flight;
    Ticket::Of(jobs[i]).index = i;
  }
  Ticket::Of(jobs.front()).answered.Notify();
}

absl::Status Dispatcher::LaunchStateless(Flight& flight) {
  auto& work = std::get<StatelessWork>(flight.jobs.front()->work);
  return flight.slot->Launch(flight.jobs, flight.oversize_area, [&](const StagedParts& parts) {
    return QueueStateless(backend_, std::move(work), parts);
  });
}

// The steps that the store refuses are answered here, and leave the flight.
absl::Status Dispatcher::LaunchSteps(Flight& flight) {
  const std::vector<Job*> batch = std::exchange(flight.jobs, {});
  std::vector<const CheckedStep*> steps;
  steps.reserve(batch.size());
  for (const Job* job : batch) steps.push_back(job->step());

  const std::vector<absl::StatusOr<PlacedStep>> placed =
      store_.Place(steps, [this](const StepCall& step) { return backend_.Admit(step); });
  std::vector<const PlacedStep*> accepted;
  for (size_t i = 0; i < batch.size(); ++i) {
    if (placed[i].ok()) {
      flight.jobs.push_back(batch[i]);
      accepted.push_back(&*placed[i]);
    } else {
      Ticket::Of(batch[i]).Refuse(placed[i].status());
    }
  }
  if (flight.jobs.empty()) return absl::OkStatus();
  const absl::Span<std::byte> pool(reservation_.pool.get(), reservation_.pool_bytes);
  return flight.slot->Launch(flight.jobs, flight.oversize_area, [&](const StagedParts& parts) {
    return QueueSteps(backend_, *flight.jobs.front()->step(), accepted, pool, parts);
  });
}

void Dispatcher::Land(Flight& flight) {
  flight.times = flight.slot->Wait();
  if (!flight.times.ok()) flight.times = Fault(flight.times.status());
  for (size_t i = 1; i < flight.jobs.size(); ++i) Ticket::Of(flight.jobs[i]).answered.Notify();
}

void Dispatcher::FreeSlot(Slot* slot, bool oversize) {
  const absl::MutexLock lock(&mutex_);
  free_slots_.push_back(slot);
  oversize_area_free_ |= oversize;
  if (scheduler_.waiting() > 0) changed_.Signal();
}

absl::Status Dispatcher::Fault(const absl::Status& cause) {
  const ErrorInfo info{.reason = "DEVICE_FAILED"};
  absl::Status lost =
      WithErrorInfo(absl::InternalError(absl::StrCat(
                        "The device failed, and all its sessions are lost: ", cause.message())),
                    info);
  Close(WithErrorInfo(absl::UnavailableError(lost.message()), info));
  bool first = false;
  {
    const absl::MutexLock lock(&mutex_);
    first = !std::exchange(faulted_, true);
  }
  if (first && hooks_.on_fault) hooks_.on_fault(lost);
  return lost;
}

}  // namespace attnd
