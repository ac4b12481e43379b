#include "server/storage/checkpointer.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/status_macros.h"
#include "server/state/ids.h"
#include "server/storage/format1.h"

namespace attnd {
namespace {

// A checkpoint falls due when its session has been idle this long, or its oldest change is this
// old.
constexpr absl::Duration kIdleBeforeCheckpoint = absl::Seconds(3);
constexpr absl::Duration kLongestUnsaved = absl::Minutes(1);
constexpr absl::Duration kPauseAfterFailure = absl::Seconds(30);
constexpr absl::Duration kCheckpointerPeriod = absl::Milliseconds(250);

// Small sessions share their waits for the disk, up to so many, or so many bytes.
constexpr size_t kMostSessionsTogether = 256;
constexpr int64_t kMostBytesTogether = 256 * kMiB;
// So many pages are described or released under the store's lock at once.
constexpr size_t kPagesAtOnce = 1 << 14;

}  // namespace

struct Checkpointer::Capture {
  SessionPtr session;
  bool is_new = false;  // If not, the session's checkpoint has all of it already.
  int64_t changes = 0;
  int64_t last_launch = -1;
  SessionInfo info;
  std::vector<PageId> pages;  // It keeps them.

  std::string checkpoint;
  absl::flat_hash_map<PageId, Catalogue::PageRow> uncatalogued;
};

Checkpointer::Checkpointer(Engine& engine, const std::filesystem::path& folder,
                           std::unique_ptr<Catalogue> catalogue, int64_t bytes, Report report)
    : engine_(engine),
      store_(engine.sessions()),
      folder_(folder),
      space_(folder, std::make_shared<PageFiles>(folder), store_),
      report_(std::move(report)),
      catalogue_(std::move(catalogue)) {
  engine_.AttachDisk(space_.files());
  store_.Attach(*this, bytes);
}

Checkpointer::~Checkpointer() {
  destroyed_.Notify();
  if (worker_.joinable()) worker_.join();
  space_.files()->Close();
  store_.Detach();
}

absl::StatusOr<std::vector<Recovery::Damaged>> Checkpointer::Load() {
  const absl::MutexLock lock(&mutex_);
  ATTND_ASSIGN_OR_RETURN(const Catalogue::Contents contents, catalogue_->Read());
  ATTND_ASSIGN_OR_RETURN(Recovery recovery, Recover(contents, store_, [this](int64_t chunk) {
                           return space_.files()->AddChunk(chunk);
                         }));
  for (Recovery::Restored& one : recovery.restored) {
    const std::string id = one.session->id;
    committed_.emplace(id, std::move(one));
  }
  return recovery.damaged;
}

absl::Status Checkpointer::Start(const std::vector<Recovery::Damaged>& to_remove) {
  Catalogue::Change change{.clears_stops = true};
  for (const Recovery::Damaged& damaged : to_remove) change.removed.push_back(damaged.id);
  {
    const absl::MutexLock lock(&mutex_);
    ATTND_RETURN_IF_ERROR(Commit(change));
  }
  space_.Tend();
  worker_ = std::thread(&Checkpointer::Work, this);
  return absl::OkStatus();
}

bool Checkpointer::Close() {
  Forget({}, [] {}).IgnoreError();
  const absl::MutexLock lock(&mutex_);
  catalogue_ = nullptr;
  store_.ReserveCatalogue(0).IgnoreError();  // Its log is gone, and the next start may need room.
  space_.Close();
  return committed_.empty() && in_doubt_.empty();
}

absl::Status Checkpointer::Sync(const SessionPtr& session) {
  ATTND_RETURN_IF_ERROR(WriteTogether({session}, /*is_last=*/false));
  const SessionStore::Locked locked(store_);
  if (!session->deleted) return absl::OkStatus();
  return NoSuch(kSessionIds, session->id, store_.options().replica);
}

void Checkpointer::Write(absl::Span<const SessionPtr> sessions, bool is_last, Outcome outcome) {
  while (!sessions.empty()) {
    size_t count = 0;
    {
      const SessionStore::Locked locked(store_);
      for (int64_t bytes = 0; count < std::min(sessions.size(), kMostSessionsTogether); ++count) {
        const SessionState& session = *sessions[count];
        if (session.changes != session.saved_changes)
          bytes += OwnBytes(session) + PageBytesOf(session);
        if (count > 0 && bytes > kMostBytesTogether) break;
      }
    }
    const absl::Status written = WriteTogether(sessions.first(count), is_last);
    for (const SessionPtr& session : sessions.first(count)) {
      // What failed for one session must not cost the others.
      outcome(session, written.ok() || count == 1 ? written : WriteTogether({session}, is_last));
    }
    sessions.remove_prefix(count);
  }
}

Checkpointer::Capture Checkpointer::CaptureOf(const SessionPtr& session) {
  const SessionStore::Locked locked(store_);
  if (session->deleted || session->changes == session->saved_changes) return {session};
  Capture capture{.session = session,
                  .is_new = true,
                  .changes = session->changes,
                  .last_launch = session->last_launch,
                  .info = {.layers = LayersOf(*session),
                           .client_state = session->client_state,
                           .ttl = session->ttl,
                           .renewable = session->renewable,
                           .labels = session->labels,
                           .client_state_serial = session->client_state_serial}};
  for (const Layer& layer : session->layers) {
    capture.pages.insert(capture.pages.end(), layer.pages().begin(), layer.pages().end());
  }
  locked.pages.Keep(capture.pages);
  return capture;
}

absl::Status Checkpointer::WriteTogether(absl::Span<const SessionPtr> sessions, bool is_last) {
  const absl::ReaderMutexLock still(&moving_);
  std::vector<Capture> captures;
  std::vector<PageId> pages;
  std::vector<int64_t> launches;
  for (const SessionPtr& session : sessions) {
    const Capture& capture = captures.emplace_back(CaptureOf(session));
    pages.insert(pages.end(), capture.pages.begin(), capture.pages.end());
    if (capture.is_new) launches.push_back(capture.last_launch);
  }
  if (launches.empty() && !is_last) return absl::OkStatus();
  absl::Status written = engine_.WriteToDisk(pages, launches);
  if (written.ok()) {
    for (Capture& capture : captures) Describe(capture);
    written = Commit(captures, is_last);
  }
  // Those that were committed now have the pages of the checkpoints that they replaced.
  for (const Capture& capture : captures) Unkeep(capture.pages);
  (written.ok() ? checkpoints_ : failed_checkpoints_) += std::ssize(launches);
  return written;
}

void Checkpointer::Describe(Capture& capture) {
  if (!capture.is_new) return;
  Checkpoint checkpoint{std::move(capture.info)};
  for (size_t first = 0; first < capture.pages.size(); first += kPagesAtOnce) {
    const SessionStore::Locked locked(store_);
    for (const PageId id : PageIds(capture.pages).subspan(first, kPagesAtOnce)) {
      const Page& page = locked.pages[id];
      checkpoint.slots.push_back(page.disk_slot);
      checkpoint.checksums.push_back(page.checksum);
      if (!page.is_catalogued)
        capture.uncatalogued[id] = {page.disk_slot, page.bytes, page.checksum};
    }
  }
  capture.checkpoint = EncodeCheckpoint(checkpoint);
}

absl::Status Checkpointer::Commit(std::vector<Capture>& captures, bool is_last) {
  const absl::MutexLock lock(&mutex_);
  Catalogue::Change change;
  for (Capture& capture : captures) {
    SessionState& session = *capture.session;
    const absl::Time now = store_.Now();
    {
      const SessionStore::Locked locked(store_);
      // It may have been deleted meanwhile, or another thread may have committed a later
      // checkpoint.
      capture.is_new &= !session.deleted && capture.changes > session.saved_changes;
      session.may_be_catalogued |= capture.is_new;
      if (is_last && !session.deleted) {
        Catalogue::Stop& stop = change.stops[session.id];
        if (session.unclaimed_since) stop = {now - *session.unclaimed_since};
      }
    }
    if (!capture.is_new) continue;
    change.sessions.push_back({session.id, std::move(capture.checkpoint)});
    for (const auto& [id, row] : capture.uncatalogued) change.pages.push_back(row);
  }
  std::ranges::sort(change.pages, {}, &Catalogue::PageRow::slot);
  const auto is_same = [](const auto& one, const auto& other) { return one.slot == other.slot; };
  change.pages.erase(std::unique(change.pages.begin(), change.pages.end(), is_same),
                     change.pages.end());

  absl::Status committed = Commit(change);
  for (Capture& capture : captures) {
    if (!capture.is_new) continue;
    if (!committed.ok()) {
      std::erase_if(capture.pages, [this](PageId id) { return in_doubt_.insert(id).second; });
      continue;
    }
    Recovery::Restored& last = committed_[capture.session->id];
    last.session = capture.session;
    std::swap(last.pages, capture.pages);
    const SessionStore::Locked locked(store_);
    capture.session->saved_changes = capture.changes;
    for (const auto& [id, row] : capture.uncatalogued) locked.pages.NoteCatalogued(id);
  }
  return committed;
}

absl::Status Checkpointer::Commit(const Catalogue::Change& change) {
  if (catalogue_ == nullptr) return FolderClosed();
  ATTND_RETURN_IF_ERROR(catalogue_->Commit(change, [this] { return space_.FreeSomeReserve(); }));
  // One that changes no row doesn't write over what a failed one may have left in the log.
  if (change.sessions.empty() && !change.always_writes) return absl::OkStatus();
  Unkeep(std::vector(in_doubt_.begin(), in_doubt_.end()));
  in_doubt_.clear();
  return absl::OkStatus();
}

absl::Status Checkpointer::DiscardFailedCommits() {
  const absl::MutexLock lock(&mutex_);
  return in_doubt_.empty() ? absl::OkStatus() : Commit({.always_writes = true});
}

void Checkpointer::Unkeep(PageIds pages) {
  for (size_t first = 0; first < pages.size(); first += kPagesAtOnce) {
    SessionStore::Locked(store_).pages.Unkeep(pages.subspan(first, kPagesAtOnce));
  }
}

absl::Status Checkpointer::Forget(absl::Span<const std::string> ids,
                                  absl::FunctionRef<void()> then) {
  std::vector<Recovery::Restored> forgotten;
  {
    const absl::MutexLock lock(&mutex_);
    for (std::string& id : store_.TakeExpiredCheckpoints()) expired_.push_back(std::move(id));
    Catalogue::Change change{.removed = expired_};
    change.removed.insert(change.removed.end(), ids.begin(), ids.end());
    if (!change.removed.empty()) ATTND_RETURN_IF_ERROR(Commit(change));
    expired_.clear();
    for (const std::string& id : change.removed) {
      if (auto node = committed_.extract(id)) forgotten.push_back(std::move(node.mapped()));
    }
    then();
  }
  for (const Recovery::Restored& one : forgotten) Unkeep(one.pages);
  return absl::OkStatus();
}

absl::StatusOr<std::vector<std::string>> Checkpointer::RemoveUnloaded(
    absl::Span<const std::string> ids) {
  const absl::MutexLock lock(&mutex_);
  if (catalogue_ == nullptr) return std::vector(ids.begin(), ids.end());
  return format1::RemoveSnapshots(folder_, store_.options().replica, ids);
}

absl::Status Checkpointer::ReservePages(int64_t page_bytes, int64_t pages, Displacing displacing) {
  absl::Status replaced;
  // An old checkpoint may hold what displaced sessions shared, so the two take turns.
  for (bool has_replaced = false;; has_replaced = !has_replaced) {
    absl::Status has_room = space_.GrowFor(page_bytes, pages);
    while (IsPoolFull(has_room)) {
      ATTND_ASSIGN_OR_RETURN(const bool has_more, Compact(page_bytes, pages));
      if (!has_more) break;
      has_room = space_.GrowFor(page_bytes, pages);
    }
    if (has_room.ok()) {
      if (SessionStore::Locked(store_).pages.CanAdd(page_bytes, pages)) return has_room;
      return store_.ReserveCatalogue(pages);
    }
    // No session gives way to a disk that is failing, since it may have room once it is back.
    if (!IsPoolFull(has_room)) return has_room;
    ATTND_RETURN_IF_ERROR(replaced);
    if (!has_replaced) {
      replaced = ReplaceOldCheckpoints();
    } else if (displacing == Displacing::kNo) {
      return has_room;
    } else {
      const int64_t free = SessionStore::Locked(store_).pages.SpareBytes(page_bytes);
      // Where the limit is not what is in the way, only slots that are freed can help.
      const int64_t needed = pages * page_bytes;
      if (!store_.DisplaceUnclaimed(needed > free ? needed - free : needed)) return has_room;
    }
    ATTND_RETURN_IF_ERROR(Forget({}, [] {}));
  }
}

absl::Status Checkpointer::ReplaceOldCheckpoints() {
  std::vector<SessionPtr> outdated;
  {
    const absl::MutexLock lock(&mutex_);
    for (const auto& [id, last] : committed_) {
      const SessionStore::Locked locked(store_);
      const auto is_unused = [&locked](PageId page) { return locked.pages[page].layers == 0; };
      if (last.session->changes != last.session->saved_changes &&
          std::ranges::any_of(last.pages, is_unused)) {
        outdated.push_back(last.session);
      }
    }
  }
  absl::Status replaced;
  Write(outdated, /*is_last=*/false,
        [&](const SessionPtr&, const absl::Status& written) { replaced.Update(written); });
  replaced.Update(DiscardFailedCommits());
  return replaced;
}

StorageUsage Checkpointer::Usage() const {
  return {checkpoints_, failed_checkpoints_,
          std::max(store_.Now() - absl::FromUnixNanos(oldest_change_nanos_), absl::ZeroDuration())};
}

void Checkpointer::Work() {
  const KeepCurrentGpu keep(engine_.device().is_gpu);
  std::vector<Pending> pending;
  while (!destroyed_.WaitForNotificationWithTimeout(kCheckpointerPeriod) &&
         engine_.CheckOpen().ok()) {
    const SessionStore::News news = store_.TakeNews();
    const absl::Time now = store_.Now();
    for (const std::weak_ptr<SessionState>& session : news.changed) {
      pending.push_back({session, now, now});
    }
    Forget({}, [] {}).IgnoreError();  // It tries again, and a checkpoint reports what is wrong.
    space_.Tend();
    WriteWhatIsDue(pending);
    Write(news.unclaimed, /*is_last=*/false,
          [this](const SessionPtr& session, const absl::Status&) { ParkOnDisk(*session); });
  }
}

void Checkpointer::WriteWhatIsDue(std::vector<Pending>& pending) {
  const absl::Time now = store_.Now();
  absl::Time oldest = absl::InfiniteFuture();
  std::vector<SessionPtr> due;
  absl::flat_hash_map<const SessionState*, absl::Time> since;
  std::erase_if(pending, [&](const Pending& one) {
    const SessionPtr session = one.session.lock();
    if (session == nullptr) return true;
    oldest = std::min(oldest, one.since);
    const bool is_idle =
        session->leases == 0 && now - session->last_used() >= kIdleBeforeCheckpoint;
    if (now < one.not_before || (!is_idle && now - one.since < kLongestUnsaved)) return false;
    since[due.emplace_back(session).get()] = one.since;
    const SessionStore::Locked locked(store_);
    session->is_noted_as_changed = false;
    return true;
  });
  oldest_change_nanos_ = absl::ToUnixNanos(oldest);

  absl::Status failure;
  int failures = 0;
  Write(due, /*is_last=*/false, [&](const SessionPtr& session, const absl::Status& written) {
    if (written.ok()) return;
    failure.Update(written);
    ++failures;
    const SessionStore::Locked locked(store_);
    if (std::exchange(session->is_noted_as_changed, true)) return;
    pending.push_back({session, since[session.get()], now + kPauseAfterFailure});
  });
  if (failure.ok() || !engine_.CheckOpen().ok()) return;
  report_({failure.code(),
           absl::StrCat("The checkpoints of ", failures,
                        " sessions failed, and will be tried again. ", failure.message())});
}

void Checkpointer::ParkOnDisk(SessionState& session) {
  for (Layer& layer : session.layers) {
    const SessionStore::Locked locked(store_);
    if (!session.unclaimed_since || layer.is_claimed()) return;
    layer.Park(/*due=*/0, locked.pages);
    for (const PageId id : layer.pages()) {
      const Page& page = locked.pages[id];
      if (!page.is_on_disk || page.residents > 0 || page.pins > 0) continue;
      locked.pages.SetPoolSlot(id, kNoSlot);
      locked.pages.SetHostSlot(id, kNoSlot);
    }
  }
}

}  // namespace attnd
