#include "embedded/remote.h"

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "client/cpp/cancellation.h"
#include "client/cpp/connection.h"
#include "client/cpp/stripes.h"
#include "proto/wire/status.h"
#include "proto/wire/transport.h"

namespace attnd::embedded {

struct Connections {
  Connections(const char* address, Credentials credentials)
      : main(address, std::move(credentials)) {}

  const Connection main;
  Stripes stripes{main, /*is_parallel=*/true};
};

}  // namespace attnd::embedded

namespace {

using attnd::embedded::Connections;

constexpr int kNoReplyYet = -1;

// Points `reply` at the status's Refusal, whose bytes go in `kept`.
int Report(const absl::Status& status, std::string& kept, attnd_bytes* reply) {
  kept = status.ok() ? "" : attnd::wire::ToRefusal(status).SerializeAsString();
  *reply = {kept.data(), kept.size()};
  return status.raw_code();
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)

struct attnd_connection {
  std::shared_ptr<Connections> connections;
};

struct attnd_stream {
  attnd::ExchangeStream exchanges;
  std::string reply;
};

struct attnd_transfer {
  int Move(absl::Span<const attnd_piece> pieces, bool writes, uint64_t call_id,
           attnd_bytes* reply) {
    std::vector<attnd::Move> moves;
    for (const auto& [offset, size, memory, gpu] : pieces) {
      auto* bytes = static_cast<std::byte*>(memory);
      moves.push_back({offset, size, writes ? bytes : nullptr, writes ? nullptr : bytes,
                       static_cast<int>(gpu)});
    }
    return Report(connections->stripes.MoveAll(buffer_id, moves, {call_id, &cancellation}), refusal,
                  reply);
  }

  std::shared_ptr<Connections> connections;
  std::string buffer_id;
  attnd::Cancellation cancellation;
  std::string refusal;
};

attnd_connection* attnd_connect(const char* address, const char* token, const char* ca,
                                const char* cert, const char* key) {
  const bool uses_tls = ca != nullptr;
  return new attnd_connection{std::make_shared<Connections>(
      address, attnd::Credentials{token, uses_tls, uses_tls ? ca : "", cert, key})};
}

void attnd_connection_free(attnd_connection* connection) { delete connection; }

attnd_stream* attnd_stream_open(attnd_connection* connection, const char* replica) {
  return new attnd_stream{{connection->connections->main, attnd::wire::kStreamSteps, replica}};
}

int attnd_stream_has_ended(attnd_stream* stream) { return stream->exchanges.HasEnded() ? 1 : 0; }

void attnd_stream_send(attnd_stream* stream, const char* request, size_t size) {
  std::string().swap(stream->reply);
  stream->exchanges.Send(absl::Cord(absl::string_view(request, size)));
}

int attnd_stream_receive(attnd_stream* stream, double seconds, int lingers, attnd_bytes* reply) {
  const std::optional<absl::StatusOr<absl::Cord>> received =
      stream->exchanges.Receive(absl::Seconds(seconds), lingers != 0);
  if (!received) return kNoReplyYet;
  if (!received->ok()) return Report(received->status(), stream->reply, reply);
  stream->reply = std::string(**received);
  *reply = {stream->reply.data(), stream->reply.size()};
  return 0;
}

void attnd_stream_cancel(attnd_stream* stream) { stream->exchanges.Cancel(); }

void attnd_stream_free(attnd_stream* stream) { delete stream; }

attnd_transfer* attnd_transfer_new(attnd_connection* connection, const char* buffer_id) {
  return new attnd_transfer{connection->connections, buffer_id};
}

int attnd_transfer_write(attnd_transfer* transfer, const attnd_piece* pieces, size_t count,
                         uint64_t call_id, attnd_bytes* reply) {
  return transfer->Move({pieces, count}, /*writes=*/true, call_id, reply);
}

int attnd_transfer_read(attnd_transfer* transfer, const attnd_piece* pieces, size_t count,
                        attnd_bytes* reply) {
  return transfer->Move({pieces, count}, /*writes=*/false, /*call_id=*/0, reply);
}

void attnd_transfer_cancel(attnd_transfer* transfer) { transfer->cancellation.Cancel(); }

void attnd_transfer_free(attnd_transfer* transfer) { delete transfer; }

// NOLINTEND(readability-identifier-naming)
