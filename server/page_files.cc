#include "server/page_files.h"

#include <xxhash.h>

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "kernels/status_macros.h"
#include "server/rpc/snapshot_header.h"
#include "server/state/page_marks.h"

namespace attnd {
namespace {

constexpr char kPagesSuffix[] = ".pages";

std::string PageFileName(const std::string& save, int64_t number) {
  return absl::StrCat(save, "-", number, kPagesSuffix);
}

int64_t ChecksumOfPart(absl::Cord& part) {
  const absl::string_view bytes = part.Flatten();
  return static_cast<int64_t>(XXH3_64bits(bytes.data(), bytes.size()));
}

}  // namespace

std::optional<std::string> SaveOfPageFile(const std::filesystem::path& file) {
  constexpr size_t kSaveDigits = 32;
  const std::pair<std::string, std::string> name =
      absl::StrSplit(file.stem().string(), absl::MaxSplits('-', 1));
  const auto& [save, number] = name;
  if (file.extension() != kPagesSuffix || save.size() != kSaveDigits || number.empty() ||
      !std::ranges::all_of(save + number, absl::ascii_isxdigit)) {
    return std::nullopt;
  }
  return save;
}

void PageFileWriter::Note(const SessionState& session) {
  for (const int64_t mark : PageMarks(session)) ++holders_[mark];
}

absl::StatusOr<std::vector<rpc::PartPlace>> PageFileWriter::WriteShared(
    const SessionState& session) {
  const std::vector<SessionTensor> tensors = TensorsOf(LayersOf(session));
  std::vector<rpc::PartPlace> places;
  std::vector<bool> is_new;
  std::vector<std::pair<Part, size_t>> new_parts;  // With their indices in `places`.
  for (const SessionTensor& tensor : tensors) {
    for (size_t i = 0; i < tensor.pages; ++i) {
      const Part part(PageMark(session.layers[tensor.layer], tensor.first_page + i), tensor.offset);
      const auto found = written_.find(part);
      is_new.push_back(found == written_.end() && holders_[part.first] > 1);
      if (is_new.back()) new_parts.emplace_back(part, places.size());
      places.push_back(found == written_.end() ? rpc::PartPlace() : found->second);
    }
  }
  if (new_parts.empty()) {
    if (std::ranges::all_of(places, &rpc::PartPlace::is_own)) places.clear();
    return places;
  }
  const int64_t file = ++files_;
  ATTND_RETURN_IF_ERROR(WritePieces(folder_ / PageFileName(save_, file), [&](ByteSink sink) {
    int64_t offset = 0;
    auto next = new_parts.begin();
    return rpc::ReadParts(engine_, session, is_new, [&](const absl::Cord& bytes) {
      absl::Cord part = bytes;
      places[(next++)->second] = {file, offset, ChecksumOfPart(part)};
      offset += std::ssize(part);
      return sink(part);
    });
  }));
  for (const auto& [part, index] : new_parts) written_[part] = places[index];
  return places;
}

absl::StatusOr<absl::Cord> PageFileReader::Read(const std::string& save,
                                                const rpc::PartPlace& place, int64_t bytes) {
  const std::string name = PageFileName(save, place.file);
  if (SaveOfPageFile(name) != save) return rpc::BadSnapshot("it names no page file.");
  const std::string path = folder_ / name;
  if (!last_file_ || last_file_->path() != path) {
    ATTND_ASSIGN_OR_RETURN(last_file_, PieceReader::Open(path));
  }
  ATTND_ASSIGN_OR_RETURN(absl::Cord part, last_file_->Read(place.offset, bytes));
  if (std::ssize(part) == bytes && ChecksumOfPart(part) == place.checksum) return part;
  return rpc::BadSnapshot("a page that it shares is damaged, at byte ", place.offset, " of ", path,
                          ".");
}

}  // namespace attnd
