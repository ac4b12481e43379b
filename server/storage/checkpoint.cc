#include "server/storage/checkpoint.h"

#include <xxhash.h>

#include <algorithm>
#include <bit>
#include <map>
#include <optional>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "attnd/storage/v1/checkpoint.pb.h"
#include "common/text.h"
#include "google/protobuf/io/coded_stream.h"
#include "google/protobuf/io/zero_copy_stream_impl_lite.h"
#include "kernels/status_macros.h"
#include "server/rpc/convert.h"
#include "server/state/ids.h"

namespace attnd {
namespace {

static_assert(std::endian::native == std::endian::little, "Pages and checksums are stored raw.");

uint64_t ChecksumOfAll(const std::vector<uint64_t>& checksums) {
  return XXH3_64bits(checksums.data(), checksums.size() * sizeof(uint64_t));
}

absl::Status NotUnderstood() {
  return absl::FailedPreconditionError(
      "this server doesn't know how its checkpoint describes it. Is it from a newer server?");
}

// Takes the next `count` slots.
void EncodeSlots(const int64_t*& slot, int64_t count, storage::v1::LayerDetails& details) {
  details.clear_page_gaps();
  for (int64_t end = 0; count > 0; --count) {
    details.add_page_gaps((*slot - end) / kPageAlignment);
    end = *slot++ + details.page_bytes();
  }
}

std::string Serialized(const storage::v1::Checkpoint& proto) {
  std::string bytes;
  {  // Otherwise labels would come in any order.
    google::protobuf::io::StringOutputStream sink(&bytes);
    google::protobuf::io::CodedOutputStream coded(&sink);
    coded.SetSerializationDeterministic(true);
    proto.SerializeToCodedStream(&coded);
  }
  return bytes;
}

absl::Status DecodeSlots(const storage::v1::LayerDetails& details, std::vector<int64_t>& slots) {
  constexpr int64_t kWidestGap = kDiskRangeBytes / kPageAlignment;
  int64_t end = 0;
  for (const int64_t gap : details.page_gaps()) {
    if (gap < -kWidestGap || gap > kWidestGap) return NotUnderstood();
    end = slots.emplace_back(end + gap * kPageAlignment) + details.page_bytes();
    if (slots.back() < 0 || end > kDiskRangeBytes) return NotUnderstood();
  }
  return absl::OkStatus();
}

// DataLoss if it is damaged.
absl::StatusOr<Checkpoint> DecodeCheckpoint(const Catalogue::Row& row,
                                            const Catalogue::Contents& contents) {
  if (!row.is_intact || !IsId(row.id)) return absl::DataLossError("Its checkpoint is damaged.");
  storage::v1::Checkpoint proto;
  if (!proto.ParseFromString(row.checkpoint)) return NotUnderstood();
  const size_t size = proto.ByteSizeLong();
  proto.DiscardUnknownFields();
  absl::StatusOr<SessionInfo> session = rpc::FromProto(proto.session());
  if (proto.ByteSizeLong() != size || !session.ok() ||
      proto.layers_size() != proto.session().layers_size()) {
    return NotUnderstood();
  }
  Checkpoint checkpoint{*std::move(session)};
  checkpoint.session.id = row.id;
  checkpoint.session.renewable = proto.session().renewable();
  checkpoint.session.client_state = proto.session().client_state();
  checkpoint.session.client_state_serial = proto.session().client_state_serial();
  const bool has_crashed = !contents.stops.contains(row.id);
  for (int i = 0; i < proto.layers_size(); ++i) {
    auto& [spec, progress, last_change] = checkpoint.session.layers[i];
    const v1::Layer& layer = proto.session().layers(i);
    const storage::v1::LayerDetails& details = proto.layers(i);
    if (layer.version() == 0 || details.page_bytes() != spec.page_bytes() ||
        details.page_gaps_size() != HeldPages(spec, progress)) {
      return NotUnderstood();
    }
    last_change = {layer.version(),       layer.writer(),     details.base_version(),
                   details.kept_tokens(), layer.sink_stamp(), layer.recovered() || has_crashed};
    ATTND_RETURN_IF_ERROR(DecodeSlots(details, checkpoint.slots));
  }
  std::vector<uint64_t> checksums;
  for (const int64_t slot : checkpoint.slots) {
    const auto found = contents.checksums.find(slot);
    if (found != contents.checksums.end()) checksums.push_back(found->second);
  }
  if (checksums.size() != checkpoint.slots.size() ||
      ChecksumOfAll(checksums) != proto.pages_checksum()) {
    return absl::DataLossError("The catalogue's record of one of its pages is damaged.");
  }
  return checkpoint;
}

// A page on the disk: its slot and its size.
using DiskPage = std::pair<int64_t, int64_t>;
using DiskPages = absl::flat_hash_map<DiskPage, PageId>;

template <typename Visit>
void ForEachDiskPage(const Checkpoint& checkpoint, Visit visit) {
  const int64_t* slot = checkpoint.slots.data();
  for (const auto& [spec, progress, last_change] : checkpoint.session.layers) {
    const int64_t page_bytes = spec.page_bytes();
    for (int64_t n = HeldPages(spec, progress); n > 0; --n) visit(DiskPage(*slot++, page_bytes));
  }
}

// Gives each page its id. One that overlaps another gets none.
absl::Status AddDiskPages(DiskPages& ids, const Catalogue::Contents& contents, SessionStore& store,
                          absl::FunctionRef<absl::Status(int64_t)> add_chunk) {
  std::vector<DiskPage> pages;
  for (const auto& [page, id] : ids) pages.push_back(page);
  std::ranges::sort(pages);
  for (auto next = pages.begin(); next != pages.end();) {
    const auto [start, page_bytes] = *next;
    std::vector<uint64_t> checksums;
    int64_t end = start;
    for (; next != pages.end() && *next == DiskPage(end, page_bytes); ++next, end += page_bytes) {
      checksums.push_back(contents.checksums.at(end));
    }
    for (int64_t chunk = start - start % kTierChunkBytes; chunk < end; chunk += kTierChunkBytes) {
      if (SessionStore::Locked(store).pages.disk().HasChunk(chunk)) continue;
      ATTND_RETURN_IF_ERROR(add_chunk(chunk));
      SessionStore::Locked(store).pages.disk().AddChunk(chunk);
    }
    int64_t slot = start;
    const SessionStore::Locked locked(store);
    for (const PageId id : locked.pages.AddFromDisk(start, page_bytes, checksums)) {
      ids[{std::exchange(slot, slot + page_bytes), page_bytes}] = id;
    }
  }
  return absl::OkStatus();
}

}  // namespace

std::string EncodeCheckpoint(const Checkpoint& checkpoint) {
  storage::v1::Checkpoint proto;
  *proto.mutable_session() = rpc::ToProto(checkpoint.session);
  proto.mutable_session()->clear_idle();
  proto.mutable_session()->set_client_state(std::string(checkpoint.session.client_state));
  const int64_t* slot = checkpoint.slots.data();
  for (const auto& [spec, progress, last_change] : checkpoint.session.layers) {
    storage::v1::LayerDetails& details = *proto.add_layers();
    details.set_base_version(last_change.base_version);
    details.set_kept_tokens(last_change.kept_tokens);
    details.set_page_bytes(spec.page_bytes());
    EncodeSlots(slot, HeldPages(spec, progress), details);
  }
  proto.set_pages_checksum(ChecksumOfAll(checkpoint.checksums));
  return Serialized(proto);
}

bool MoveCheckpoint(Catalogue::Row& row, absl::Span<const int64_t> slots) {
  storage::v1::Checkpoint proto;
  if (!row.is_intact || !proto.ParseFromString(row.checkpoint)) return false;
  const int64_t* slot = slots.data();
  for (storage::v1::LayerDetails& details : *proto.mutable_layers()) {
    if (details.page_gaps_size() > slots.end() - slot) return false;
    EncodeSlots(slot, details.page_gaps_size(), details);
  }
  row.checkpoint = Serialized(proto);
  return true;
}

absl::StatusOr<Recovery> Recover(const Catalogue::Contents& contents, SessionStore& store,
                                 absl::FunctionRef<absl::Status(int64_t)> add_chunk) {
  const std::string& replica = store.options().replica;
  Recovery recovery;
  std::map<std::string, Checkpoint> checkpoints;
  DiskPages ids;
  for (const Catalogue::Row& row : contents.sessions) {
    absl::StatusOr<Checkpoint> checkpoint = DecodeCheckpoint(row, contents);
    if (absl::IsDataLoss(checkpoint.status())) {
      recovery.damaged.push_back({row.id, std::string(checkpoint.status().message())});
      continue;
    }
    if (!checkpoint.ok() || !absl::StartsWith(row.id, replica + ".")) {
      return absl::FailedPreconditionError(absl::StrCat(
          "Cannot restore session ", row.id, ": ",
          checkpoint.ok() ? absl::StrCat("it is not of --replica ", replica,
                                         ". Start with the last run's, or with another folder.")
                          : std::string(checkpoint.status().message())));
    }
    ForEachDiskPage(*checkpoint, [&ids](DiskPage page) { ids.emplace(page, kNoPage); });
    checkpoints.emplace(row.id, *std::move(checkpoint));
  }
  ATTND_RETURN_IF_ERROR(AddDiskPages(ids, contents, store, add_chunk));

  for (auto& [id, checkpoint] : checkpoints) {
    std::vector<PageId> pages;
    ForEachDiskPage(checkpoint, [&](DiskPage page) { pages.push_back(ids.at(page)); });
    checkpoint.slots = std::vector<int64_t>();
    if (std::ranges::count(pages, kNoPage) > 0) {
      recovery.damaged.push_back({id, "One of its pages lies where another does."});
      continue;
    }
    const auto stop = contents.stops.find(id);
    const bool has_stopped = stop != contents.stops.end();
    std::optional<absl::Duration> unclaimed_for;
    if (has_stopped) unclaimed_for = stop->second.unclaimed_for;
    const SessionPtr session = store.Restore(checkpoint.session, pages, unclaimed_for);
    const SessionStore::Locked locked(store);
    locked.pages.Keep(pages);
    // A stop must write down that the session was recovered.
    if (has_stopped) session->saved_changes = session->changes;
    recovery.restored.push_back({session, std::move(pages)});
  }
  const SessionStore::Locked locked(store);
  for (const auto& [page, id] : ids) {
    if (id != kNoPage) locked.pages.Unkeep({id});
  }
  return recovery;
}

}  // namespace attnd
