#include "server/rpc/snapshot.h"

#include <xxhash.h>

#include <algorithm>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "common/bytes.h"
#include "common/text.h"
#include "kernels/status_macros.h"
#include "kernels/types/host_device.h"
#include "server/rpc/snapshot_header.h"

namespace attnd::rpc {
namespace {

// Several times that of a session with every layer that it may have.
constexpr uint64_t kLongestHeader = 4 * kMiB;
static_assert(kChecksumBytes == sizeof(XXH128_canonical_t));

class Checksum {
 public:
  Checksum() : state_(XXH3_createState(), XXH3_freeState) { XXH3_128bits_reset(state_.get()); }

  void Add(const absl::Cord& bytes) {
    for (const absl::string_view piece : bytes.Chunks()) {
      XXH3_128bits_update(state_.get(), piece.data(), piece.size());
    }
  }

  std::string Digest() const {
    XXH128_canonical_t digest;
    XXH128_canonicalFromHash(&digest, XXH3_128bits_digest(state_.get()));
    return {reinterpret_cast<const char*>(digest.digest), sizeof(digest.digest)};
  }

 private:
  std::unique_ptr<XXH3_state_t, decltype(&XXH3_freeState)> state_;
};

// Passes on what `write` gives, and then the checksum that SnapshotReader::Finish expects.
absl::Status WriteWithChecksum(ByteSink sink, absl::FunctionRef<absl::Status(ByteSink)> write) {
  Checksum checksum;
  ATTND_RETURN_IF_ERROR(write([&](const absl::Cord& bytes) {
    checksum.Add(bytes);
    return sink(bytes);
  }));
  return sink(absl::Cord(checksum.Digest()));
}

class SnapshotReader {
 public:
  explicit SnapshotReader(ByteSource source) : source_(source) {}

  absl::StatusOr<absl::Cord> Take(int64_t size) {
    while (std::ssize(unread_) < size) {
      ATTND_ASSIGN_OR_RETURN(const absl::Cord more, source_());
      if (more.empty())
        return BadSnapshot("it is cut short, at ", taken_ + unread_.size(), " bytes.");
      unread_.Append(more);
    }
    absl::Cord bytes = unread_.Subcord(0, size);
    unread_.RemovePrefix(size);
    checksum_.Add(bytes);
    taken_ += size;
    return bytes;
  }

  absl::Status CopyTo(ByteSink sink, int64_t size) {
    for (; size > 0; size -= kMiB) {
      ATTND_ASSIGN_OR_RETURN(const absl::Cord bytes, Take(std::min(size, kMiB)));
      ATTND_RETURN_IF_ERROR(sink(bytes));
    }
    return absl::OkStatus();
  }

  absl::Status Skip(int64_t size) {
    return CopyTo([](const absl::Cord&) { return absl::OkStatus(); }, size);
  }

  template <typename Number>
  absl::StatusOr<std::vector<Number>> TakeNumbers(int64_t count) {
    ATTND_ASSIGN_OR_RETURN(const absl::Cord bytes, Take(count * sizeof(Number)));
    std::vector<Number> numbers(count);
    CopyBytes(bytes, reinterpret_cast<std::byte*>(numbers.data()));
    return numbers;
  }

  absl::Status Finish() {
    const std::string digest = checksum_.Digest();
    ATTND_ASSIGN_OR_RETURN(const absl::Cord stated, Take(kChecksumBytes));
    if (stated != digest) return BadSnapshot("its checksum is wrong, so it has been damaged.");
    if (unread_.empty()) {
      ATTND_ASSIGN_OR_RETURN(unread_, source_());
    }
    return unread_.empty() ? absl::OkStatus() : BadSnapshot("there are bytes after its end.");
  }

 private:
  const ByteSource source_;
  absl::Cord unread_;
  size_t taken_ = 0;
  Checksum checksum_;
};

absl::StatusOr<SnapshotHeader> ReadHeader(SnapshotReader& reader) {
  ATTND_ASSIGN_OR_RETURN(const std::vector<uint64_t> size, reader.TakeNumbers<uint64_t>(1));
  if (size[0] > kLongestHeader) return NotSafetensors();
  ATTND_ASSIGN_OR_RETURN(const absl::Cord json, reader.Take(static_cast<int64_t>(size[0])));
  return ParseSnapshotHeader(std::string(json));
}

// Reads the layers' tensors into the session's pages, less those that are `filled`.
absl::Status FillPages(Engine& engine, SnapshotReader& reader, const SnapshotHeader& header,
                       const PageSet& filled, const SessionState& session) {
  const auto take = [&reader](int64_t size) { return reader.Take(size); };
  for (const SessionTensor& tensor : TensorsOf(header.layers)) {
    ATTND_RETURN_IF_ERROR(engine.Write(tensor, session, filled, take));
  }
  return absl::OkStatus();
}

// The same from a fork's file. It doesn't read again what an earlier fork has filled.
absl::Status FillForkPages(Engine& engine, SnapshotReader& reader, const SnapshotHeader& header,
                           const PageSet& filled, const SessionState& session,
                           ReadSharedPart read_shared) {
  ATTND_ASSIGN_OR_RETURN(const std::vector<PartPlace> places,
                         reader.TakeNumbers<PartPlace>(header.PartPlaceCount()));
  auto next_place = places.begin();
  for (const SessionTensor& tensor : TensorsOf(header.layers)) {
    const PageId* next_page = &session.layers[tensor.layer].pages()[tensor.first_page];
    const auto take = [&](int64_t size) -> absl::StatusOr<absl::Cord> {
      const PartPlace& place = *next_place++;
      const bool is_filled = filled.contains(*next_page++);
      if (place.is_own()) return reader.Take(size);
      return is_filled ? absl::Cord() : read_shared(header.save, place, size);
    };
    ATTND_RETURN_IF_ERROR(engine.Write(tensor, session, filled, take));
  }
  return absl::OkStatus();
}

// Reads what follows the pages, and gives the client_state once the whole has proved sound.
absl::StatusOr<absl::Cord> ReadRest(SnapshotReader& reader, const SnapshotHeader& header) {
  ATTND_ASSIGN_OR_RETURN(const absl::Cord client_state, reader.Take(header.client_state_bytes));
  ATTND_RETURN_IF_ERROR(reader.Finish());
  return absl::Cord(std::string(client_state));
}

void Complete(SessionState& session, const SnapshotHeader& header, absl::Cord client_state) {
  session.client_state = std::move(client_state);
  session.labels = header.labels;
  session.ttl = header.ttl;
  session.renewable = header.renewable;
}

// Unclaimed sessions must not give way to a snapshot that then proves to be damaged. So one that
// needs their room is first received whole, into a file.
absl::StatusOr<DetachedSession> ImportThroughFile(Engine& engine, SnapshotReader& reader,
                                                  const SnapshotHeader& header,
                                                  const std::string& owner) {
  int64_t bytes = 0;
  for (const SessionTensor& tensor : TensorsOf(header.layers)) bytes += tensor.bytes();
  absl::Cord client_state;
  const auto receive = [&](ByteSink file) {
    const auto copy = [&](ByteSink write) { return reader.CopyTo(write, bytes); };
    ATTND_RETURN_IF_ERROR(WriteWithChecksum(file, copy));
    ATTND_ASSIGN_OR_RETURN(client_state, ReadRest(reader, header));
    return absl::OkStatus();
  };
  DetachedSession session;
  const auto load = [&](ByteSource file) {
    SnapshotReader tensors(file);
    ATTND_ASSIGN_OR_RETURN(session, engine.Reserve(header.layers, {}, owner, Displacing::kYes));
    ATTND_RETURN_IF_ERROR(FillPages(engine, tensors, header, {}, *session));
    return tensors.Finish();
  };
  ATTND_RETURN_IF_ERROR(engine.sessions().storage()->Spool(bytes, receive, load));
  Complete(*session, header, std::move(client_state));
  return session;
}

}  // namespace

absl::Status WriteSnapshot(Engine& engine, const SessionState& frozen, ByteSink sink) {
  const SnapshotHeader header{.layers = LayersOf(frozen),
                              .ttl = frozen.ttl,
                              .client_state_bytes = std::ssize(frozen.client_state),
                              .renewable = frozen.renewable,
                              .labels = frozen.labels};
  ATTND_ASSIGN_OR_RETURN(const std::string encoded, EncodeSnapshotHeader(header));
  return WriteWithChecksum(sink, [&](ByteSink write) {
    ATTND_RETURN_IF_ERROR(write(absl::Cord(encoded)));
    for (const SessionTensor& tensor : TensorsOf(header.layers)) {
      ATTND_RETURN_IF_ERROR(engine.Read(tensor, frozen, write));
    }
    return write(frozen.client_state);
  });
}

absl::StatusOr<DetachedSession> ImportSnapshot(Engine& engine, ByteSource source,
                                               const std::string& owner) {
  SnapshotReader reader(source);
  ATTND_ASSIGN_OR_RETURN(SnapshotHeader header, ReadHeader(reader));
  if (header.own_bytes) {
    return BadSnapshot(
        "it is a fork from a state folder, and other files there have its shared pages. "
        "Start a server on that folder, and export the session.");
  }
  // The session is a new one, which no writer has changed. Its sinks are the same.
  for (LayerInfo& layer : header.layers)
    layer.last_change = {.sink_stamp = layer.last_change.sink_stamp};
  // A client's marks could name anyone's pages.
  ATTND_RETURN_IF_ERROR(reader.Skip(header.PageMarkCount() * sizeof(int64_t)));
  absl::StatusOr<DetachedSession> session =
      engine.Reserve(header.layers, {}, owner, Displacing::kNo);
  if (!session.ok()) {
    const bool could_fit = absl::IsResourceExhausted(session.status()) &&
                           engine.sessions().CouldDisplaceFor(header.layers, owner);
    return could_fit ? ImportThroughFile(engine, reader, header, owner) : session;
  }
  ATTND_RETURN_IF_ERROR(FillPages(engine, reader, header, {}, **session));
  ATTND_ASSIGN_OR_RETURN(absl::Cord client_state, ReadRest(reader, header));
  Complete(**session, header, std::move(client_state));
  return session;
}

absl::Status VerifySnapshot(ByteSource source) {
  SnapshotReader reader(source);
  ATTND_ASSIGN_OR_RETURN(const SnapshotHeader header, ReadHeader(reader));
  ATTND_RETURN_IF_ERROR(reader.Skip(header.PageMarkCount() * sizeof(int64_t)));
  if (header.own_bytes) {
    ATTND_RETURN_IF_ERROR(
        reader.Skip(header.PartPlaceCount() * sizeof(PartPlace) + *header.own_bytes));
  } else {
    for (const SessionTensor& tensor : TensorsOf(header.layers)) {
      ATTND_RETURN_IF_ERROR(reader.Skip(tensor.bytes()));
    }
  }
  ATTND_RETURN_IF_ERROR(reader.Skip(header.client_state_bytes));
  return reader.Finish();
}

absl::StatusOr<std::string> SaveNeededBy(ByteSource source) {
  SnapshotReader reader(source);
  ATTND_ASSIGN_OR_RETURN(const SnapshotHeader header, ReadHeader(reader));
  return header.own_bytes ? header.save : "";
}

absl::StatusOr<DetachedSession> RestoreSnapshot(Engine& engine, ByteSource source,
                                                LoadedPages& loaded, ReadSharedPart read_shared) {
  SnapshotReader reader(source);
  ATTND_ASSIGN_OR_RETURN(const SnapshotHeader header, ReadHeader(reader));
  ATTND_ASSIGN_OR_RETURN(const std::vector<int64_t> marks,
                         reader.TakeNumbers<int64_t>(header.PageMarkCount()));
  const auto [shared, filled] = loaded.Find(header.save, marks, header.layers);
  ATTND_ASSIGN_OR_RETURN(DetachedSession session, engine.Reserve(header.layers, shared));
  ATTND_RETURN_IF_ERROR(header.own_bytes
                            ? FillForkPages(engine, reader, header, filled, *session, read_shared)
                            : FillPages(engine, reader, header, filled, *session));
  ATTND_ASSIGN_OR_RETURN(absl::Cord client_state, ReadRest(reader, header));
  Complete(*session, header, std::move(client_state));
  loaded.Add(header.save, marks, *session);
  return session;
}

}  // namespace attnd::rpc
