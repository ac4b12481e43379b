// Any checkpoints are either refused, or become sessions whose pages lie apart on the disk, and
// that are written and read again as they are. Either way every page comes back.

#include <xxhash.h>

#include <map>
#include <string>
#include <vector>

#include "absl/strings/str_split.h"
#include "attnd/storage/v1/checkpoint.pb.h"
#include "google/protobuf/text_format.h"
#include "server/storage/checkpoint.h"
#include "tests/fuzz/fuzzer.h"

namespace attnd::test {
namespace {

// A line is a checkpoint as text, or else its bytes. No mutation would find the right checksums.
void AddRow(const std::string& line, Catalogue::Contents& contents) {
  storage::v1::Checkpoint proto;
  if (!google::protobuf::TextFormat::ParseFromString(line, &proto)) proto.ParseFromString(line);
  std::vector<uint64_t> checksums;
  for (const storage::v1::LayerDetails& layer : proto.layers()) {
    uint64_t end = 0;
    for (const uint64_t gap : layer.page_gaps()) {
      const uint64_t slot = end + gap * kPageAlignment;
      contents.checksums[static_cast<int64_t>(slot)] = checksums.emplace_back(slot);
      end = slot + layer.page_bytes();
    }
  }
  proto.set_pages_checksum(XXH3_64bits(checksums.data(), checksums.size() * sizeof(uint64_t)));
  const std::string number = std::to_string(contents.sessions.size());
  const std::string id = "local." + std::string(32 - number.size(), '0') + number;
  contents.sessions.push_back({id, proto.SerializeAsString()});
  contents.stops[id] = {};
}

// The checkpoints of the sessions that come back.
std::vector<Catalogue::Row> RecoverAndSave(const Catalogue::Contents& contents) {
  SessionStore store(kMiB, {}, [] { return absl::UnixEpoch(); });
  SessionStore::Locked(store).pages.AttachDisk(kGiB);
  int chunks = 0;
  const absl::StatusOr<Recovery> recovery = Recover(contents, store, [&chunks](int64_t) {
    return ++chunks < 1000 ? absl::OkStatus() : absl::ResourceExhaustedError("The disk is full.");
  });
  if (!recovery.ok()) {
    Require(store.Usage().sessions == 0, "A refusal adds no session.");
    return {};
  }
  std::vector<Catalogue::Row> rows;
  std::map<int64_t, PageId> by_slot;
  for (const auto& [session, pages] : recovery->restored) {
    Checkpoint checkpoint{store.Get(session->id).value()};
    const SessionStore::Locked locked(store);
    for (const PageId id : pages) {
      checkpoint.slots.push_back(locked.pages[id].disk_slot);
      checkpoint.checksums.push_back(locked.pages[id].checksum);
      Require(by_slot.emplace(checkpoint.slots.back(), id).first->second == id,
              "A slot is one page.");
    }
    rows.push_back({session->id, EncodeCheckpoint(checkpoint)});
  }
  int64_t end = 0;
  for (const auto& [slot, id] : by_slot) {
    Require(slot >= end, "No two pages overlap.");
    end = slot + SessionStore::Locked(store).pages[id].bytes;
  }
  for (const auto& [session, pages] : recovery->restored) {
    Require(store.Delete({session->id}).ok(), "A session can be deleted.");
    SessionStore::Locked(store).pages.Unkeep(pages);
  }
  Require(store.Usage().state_used_bytes == 0, "Every page comes back.");
  return rows;
}

}  // namespace

void Fuzz(absl::string_view input) {
  const google::protobuf::LogSilencer of_syntax_errors;
  Catalogue::Contents contents;
  for (const absl::string_view line : absl::StrSplit(input, '\n', absl::SkipEmpty())) {
    AddRow(std::string(line), contents);
  }
  contents.sessions = RecoverAndSave(contents);
  const std::vector<Catalogue::Row> again = RecoverAndSave(contents);
  Require(std::ranges::equal(again, contents.sessions, {}, &Catalogue::Row::checkpoint,
                             &Catalogue::Row::checkpoint),
          "A checkpoint comes back as it was written.");
}

}  // namespace attnd::test
