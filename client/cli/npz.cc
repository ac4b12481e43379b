#include "client/cli/npz.h"

#include <zip.h>

#include <algorithm>
#include <deque>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "client/cli/npy.h"
#include "common/bytes.h"
#include "common/text.h"
#include "kernels/check/refuse.h"
#include "kernels/status_macros.h"

namespace attnd::cli {
namespace {

using ZipSource = std::unique_ptr<zip_source_t, decltype(&zip_source_free)>;
using ZipArchive = std::unique_ptr<zip_t, decltype(&zip_discard)>;
using ZipMember = std::unique_ptr<zip_file_t, decltype(&zip_fclose)>;

constexpr absl::string_view kMemberSuffix = ".npy";

ZipSource SourceOver(absl::string_view bytes) {
  return {zip_source_buffer_create(bytes.data(), bytes.size(), 0, nullptr), zip_source_free};
}

// Null if it can't be opened.
ZipArchive OpenZip(const ZipSource& source, int flags) {
  ZipArchive archive(zip_open_from_source(source.get(), flags, nullptr), zip_discard);
  if (archive != nullptr) zip_source_keep(source.get());  // Both will free it.
  return archive;
}

absl::StatusOr<std::vector<zip_stat_t>> ListMembers(zip_t* archive, uint64_t most_bytes) {
  std::vector<zip_stat_t> members(zip_get_num_entries(archive, 0));
  uint64_t room = most_bytes;
  for (size_t index = 0; index < members.size(); ++index) {
    zip_stat_t& member = members[index];
    if (zip_stat_index(archive, index, 0, &member) != 0) {
      return Refuse("its zip directory is damaged: ", zip_strerror(archive), ".");
    }
    if (absl::EndsWith(member.name, "/data.pkl")) {
      return Refuse("it was written by torch.save, and only Python can read its pickle. Use ",
                    "safetensors.torch.save_file({\"q\": q, \"k\": k, \"v\": v}, path).");
    }
    if (member.size > room) {
      return Refuse("it unpacks to over ", FormatBytes(most_bytes),
                    ", which is more than attnctl can hold here.");
    }
    room -= member.size;
  }
  return members;
}

// Memory follows the bytes that come, since the size in the directory may be false.
absl::StatusOr<std::string> Unpack(zip_t* archive, const zip_stat_t& member,
                                   const std::string& name) {
  const auto failure = [&](const char* cause) {
    return Refuse(name, " can't be unpacked (", cause, "). Is the file damaged?");
  };
  const ZipMember file(zip_fopen_index(archive, member.index, 0), zip_fclose);
  if (file == nullptr) return failure(zip_strerror(archive));
  std::string bytes;
  for (;;) {  // To the very end, where libzip checks the CRC.
    const size_t had = bytes.size();
    bytes.resize(had + std::min<uint64_t>(member.size - had, kMiB) + 1);
    const zip_int64_t came = zip_fread(file.get(), &bytes[had], bytes.size() - had);
    if (came < 0) return failure(zip_file_strerror(file.get()));
    bytes.resize(had + came);
    if (bytes.size() > member.size) return failure("it is longer than the directory says");
    if (came == 0) return bytes;
  }
}

// libzip reads the header and the tensor when the archive is closed.
bool AddMember(zip_t* archive, const std::string& name, std::string& header,
               const TensorView& tensor) {
  const zip_buffer_fragment_t pieces[] = {
      {reinterpret_cast<zip_uint8_t*>(header.data()), header.size()},
      {reinterpret_cast<zip_uint8_t*>(const_cast<std::byte*>(tensor.bytes.data())),
       tensor.bytes.size()}};
  ZipSource source(zip_source_buffer_fragment(archive, pieces, tensor.bytes.empty() ? 1 : 2, 0),
                   zip_source_free);
  const zip_int64_t index =
      zip_file_add(archive, absl::StrCat(name, kMemberSuffix).c_str(), source.get(), 0);
  if (index < 0) return false;
  zip_source_keep(source.get());
  return zip_set_file_compression(archive, index, ZIP_CM_STORE, 0) == 0;
}

}  // namespace

absl::StatusOr<FileTensors> ParseNpz(absl::string_view file, uint64_t most_bytes) {
  const ZipArchive archive = OpenZip(SourceOver(file), ZIP_RDONLY);
  if (archive == nullptr) {
    return Refuse("it has no valid zip directory at its end. Is the file cut short?");
  }
  ATTND_ASSIGN_OR_RETURN(const std::vector<zip_stat_t> members,
                         ListMembers(archive.get(), most_bytes));
  FileTensors tensors;
  for (const zip_stat_t& member : members) {
    const std::string key(absl::StripSuffix(member.name, kMemberSuffix));
    const std::string name = "array " + Quoted(key);
    if (tensors.contains(key)) return Refuse("it holds ", name, " twice.");
    ATTND_ASSIGN_OR_RETURN(std::string bytes, Unpack(archive.get(), member, name));
    const auto unpacked = std::make_shared<const std::string>(std::move(bytes));
    ATTND_ASSIGN_OR_RETURN(FileTensor tensor, ParseNpy(*unpacked, name));
    if (tensor.storage == nullptr) tensor.storage = unpacked;
    tensors[key] = std::move(tensor);
  }
  return tensors;
}

absl::Status WriteNpz(const NamedTensors& tensors, ByteSink sink) {
  absl::Status failure = absl::ResourceExhaustedError("There is no memory to make the .npz.");
  const ZipSource whole = SourceOver({});
  std::deque<std::string> headers;
  ZipArchive archive = OpenZip(whole, ZIP_TRUNCATE);
  if (archive == nullptr) return failure;
  for (const auto& [name, tensor] : tensors) {
    if (!AddMember(archive.get(), name, headers.emplace_back(NpyHeader(tensor)), tensor)) {
      return failure;
    }
  }
  if (zip_t* closing = archive.release(); zip_close(closing) != 0) {
    archive.reset(closing);  // Only a close that works frees it.
    return failure;
  }

  if (zip_source_open(whole.get()) != 0) return failure;
  for (;;) {
    const auto [block, bytes] = UninitializedCord(kMiB);
    const zip_int64_t came = zip_source_read(whole.get(), bytes, block.size());
    if (came <= 0) return came == 0 ? absl::OkStatus() : failure;
    ATTND_RETURN_IF_ERROR(sink(block.Subcord(0, came)));
  }
}

}  // namespace attnd::cli
