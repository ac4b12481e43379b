// Any bytes are either refused, or become a session that can be exported and imported again. Either
// way every page comes back.

#include <xxhash.h>

#include <string>
#include <utility>
#include <vector>

#include "server/rpc/snapshot.h"
#include "tests/fuzz/small_engine.h"

namespace attnd::test {
namespace {

// No mutation would find the right checksum.
std::string WithChecksum(absl::string_view file) {
  XXH128_canonical_t digest;
  file.remove_suffix(std::min(file.size(), sizeof(digest)));
  XXH128_canonicalFromHash(&digest, XXH3_128bits(file.data(), file.size()));
  return std::string(file).append(reinterpret_cast<const char*>(&digest), sizeof(digest));
}

auto SourceOf(const std::string& file) {
  return [rest = std::make_shared<absl::Cord>(file)]() -> absl::StatusOr<absl::Cord> {
    return std::exchange(*rest, {});
  };
}

std::string Exported(const SessionState& session) {
  std::string file;
  const auto append = [&file](const absl::Cord& some) {
    absl::StrAppend(&file, std::string(some));
    return absl::OkStatus();
  };
  Require(rpc::WriteSnapshot(SmallEngine(), session, append).ok(), "A session can be exported.");
  return file;
}

void Load(const std::string& file) {
  absl::StatusOr<DetachedSession> session = rpc::ImportSnapshot(SmallEngine(), SourceOf(file));
  if (!session.ok()) {
    return Require(
        absl::IsInvalidArgument(session.status()) || absl::IsResourceExhausted(session.status()),
        "A refusal blames the file or the pool.");
  }
  const std::string once = Exported(**session);
  session->reset();
  session = rpc::ImportSnapshot(SmallEngine(), SourceOf(once));
  Require(session.ok() && Exported(**session) == once, "An export comes back whole.");
}

// The second shares the first one's pages, if the file has marks.
void RestoreTwice(const std::string& file) {
  if (!rpc::VerifySnapshot(SourceOf(file)).ok()) return;
  LoadedPages pages;
  const auto zeros = [](const std::string& /*save*/, const rpc::PartPlace& /*place*/,
                        int64_t bytes) {
    return absl::StatusOr<absl::Cord>(absl::Cord(std::string(bytes, 0)));
  };
  const auto first = rpc::RestoreSnapshot(SmallEngine(), SourceOf(file), pages, zeros);
  const std::string before = first.ok() ? Exported(**first) : "";
  const auto second = rpc::RestoreSnapshot(SmallEngine(), SourceOf(file), pages, zeros);
  Require(!first.ok() || Exported(**first) == before, "A file changes no other session.");
}

}  // namespace

void Fuzz(absl::string_view input) {
  const std::string file = WithChecksum(input);
  Load(file);
  RestoreTwice(file);
  RequireAllFree();
}

}  // namespace attnd::test
