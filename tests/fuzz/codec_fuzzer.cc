// The wire codec takes only what Protobuf takes, and reads the same message in it, however the
// bytes are cut into pieces.

#include <string>

#include "absl/strings/cord.h"
#include "attnd/v1/attention_service.pb.h"
#include "google/protobuf/stubs/logging.h"
#include "proto/wire/codec.h"
#include "tests/fuzz/fuzzer.h"

namespace attnd::test {
namespace {

template <typename Message>
void Compare(absl::string_view bytes, size_t piece_bytes) {
  absl::Cord pieces;
  for (size_t at = 0; at < bytes.size(); at += piece_bytes) {
    pieces.Append(absl::MakeCordFromExternal(bytes.substr(at, piece_bytes), [] {}));
  }
  Message ours;
  wire::Payloads payloads;
  if (!wire::Decode(pieces, ours, &payloads).ok()) return;
  Message theirs;
  Require(theirs.ParseFromString(std::string(bytes)), "Protobuf takes what the codec does.");
  Require(wire::Encode(ours, &payloads).value() == theirs.SerializeAsString(),
          "Both read the same message.");
}

}  // namespace

void Fuzz(absl::string_view input) {
  const google::protobuf::LogSilencer of_bad_utf8;
  // A Cord joins pieces of under 512 bytes.
  for (const size_t piece_bytes : {input.size(), size_t{512}}) {
    Compare<v1::StreamStepsRequest>(input, piece_bytes);
    Compare<v1::BackwardRequest>(input, piece_bytes);
    Compare<v1::CreateSessionRequest>(input, piece_bytes);
  }
}

}  // namespace attnd::test
