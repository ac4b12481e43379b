/* The part of libattnd's C interface that is a client of a server: the C++ client's streams of
 * steps and its stripes, for a client in another language. That client keeps all else, such as
 * sessions' positions, retries and timeouts.
 *
 * A failure is a gRPC status code, with a serialized `Refusal` in `reply`. A reply belongs to the
 * stream or the transfer that gave it, and lasts until that one's next call.
 *
 * Thread safety: a connection may be used from any thread. A stream or a transfer is for one thread
 * at a time, but any may cancel it. gRPC doesn't survive fork(): once a process has called
 * attnd_connect, its forked children must call none of these.
 */

#ifndef ATTND_EMBEDDED_REMOTE_H_
#define ATTND_EMBEDDED_REMOTE_H_

#include <stddef.h>
#include <stdint.h>

#include "c.h"

#ifdef __cplusplus
extern "C" {
#endif

/* NOLINTBEGIN(readability-identifier-naming) */

typedef struct attnd_connection attnd_connection;
typedef struct attnd_stream attnd_stream;
typedef struct attnd_transfer attnd_transfer;

/* It connects when first used. TLS is off if `ca` is null, and an empty `ca` is for gRPC's default
 * roots. That, `cert` and `key` are PEM text. An empty `token`, `cert` or `key` is not used. */
attnd_connection* attnd_connect(const char* address, const char* token, const char* ca,
                                const char* cert, const char* key);
/* Its streams and transfers may outlive it. */
void attnd_connection_free(attnd_connection* connection);

/* A call of StreamSteps, to that replica unless the name is empty. */
attnd_stream* attnd_stream_open(attnd_connection* connection, const char* replica);
/* Whether the server has ended the stream since its last reply. */
int attnd_stream_has_ended(attnd_stream* stream);
/* Starts to send a copy of a StreamStepsRequest. The last one must have had its reply. */
void attnd_stream_send(attnd_stream* stream, const char* request, size_t size);
/* Returns 0 with the StreamStepsResponse, or -1 if it hasn't come in `seconds`, or else a failure,
 * which ends the stream. With `lingers` it polls for a moment before it sleeps. */
int attnd_stream_receive(attnd_stream* stream, double seconds, int lingers, attnd_bytes* reply);
void attnd_stream_cancel(attnd_stream* stream);
void attnd_stream_free(attnd_stream* stream);

/* Some of the caller's memory, and its place in a buffer. */
typedef struct attnd_piece {
  int64_t offset;
  int64_t size;
  void* memory;
  int64_t gpu; /* The CUDA device that holds it, whose work on it must have ended, or else -1. */
} attnd_piece;

/* A write to a buffer, or a read of it, in stripes. */
attnd_transfer* attnd_transfer_new(attnd_connection* connection, const char* buffer_id);
/* These two block, and return 0 or a failure. `call_id` is that of `WriteBufferRequest`. */
int attnd_transfer_write(attnd_transfer* transfer, const attnd_piece* pieces, size_t count,
                         uint64_t call_id, attnd_bytes* reply);
int attnd_transfer_read(attnd_transfer* transfer, const attnd_piece* pieces, size_t count,
                        attnd_bytes* reply);
/* Once this returns, a read writes no more to its pieces. A write needs its pieces until it has
 * returned, which takes as long as the connection lasts if the server has stopped reading. */
void attnd_transfer_cancel(attnd_transfer* transfer);
void attnd_transfer_free(attnd_transfer* transfer);

/* NOLINTEND(readability-identifier-naming) */

#ifdef __cplusplus
}
#endif

#endif /* ATTND_EMBEDDED_REMOTE_H_ */
