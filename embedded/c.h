/* The C interface of libattnd: attnd's engine inside the caller's process.
 *
 * Requests and replies are the serialized messages of proto/attnd/v1, so every call means what it
 * does in a server, and gives the same bits. Tensors travel beside the messages, as DLPack's.
 *
 * Each function that returns an int gives 0, or else a gRPC status code. It points `reply`, which
 * may be null, at the method's response, or else at a `Refusal`, which attnd_free must then free.
 * No function changes the current CUDA device.
 *
 * Thread safety: any function may be called from any thread, but attnd_close must be an engine's
 * last call. An engine doesn't survive fork(), and has no threads but the CPU kernels' workers.
 */

#ifndef ATTND_EMBEDDED_C_H_
#define ATTND_EMBEDDED_C_H_

#include <dlpack/dlpack.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* NOLINTBEGIN(readability-identifier-naming) */

typedef struct attnd_engine attnd_engine;
typedef struct attnd_appender attnd_appender;

typedef struct attnd_bytes {
  const char* data;
  size_t size;
} attnd_bytes;

void attnd_free(attnd_bytes* reply);

/* It must be in host memory or on the engine's GPU. Indices, such as cu_seqlens, must be in host
 * memory. It must be dense and row-major. But unless the operator is recurrent or a neighborhood,
 * q, k and v on the engine's device may have other strides, if:
 *   - the dim is contiguous;
 *   - the address, and the strides of tokens and of heads, are multiples of 16 bytes;
 *   - those two strides are at least a row, and a token's is at most 16 MiB;
 *   - the batch's stride is a multiple of a token's, or zero. */
typedef struct attnd_tensor {
  const char* name; /* As in the request or the response: "q", "out", "d_k". */
  DLTensor tensor;
} attnd_tensor;

/* Whether an engine on the tensor's device takes it for `dense`: 1 or 0. It reads no data. */
int attnd_can_read(const attnd_tensor* tensor);

/* `flags` are the server's, such as "--device=cuda:1", and its ATTND_* variables are read too.
 * Sessions take memory as they grow, up to --pool-bytes. A --state-dir is opened now. */
int attnd_open(const char* const* flags, size_t count, attnd_engine** engine, attnd_bytes* reply);
/* With a --state-dir, saves the sessions there, and refuses every later call. Else does nothing. */
int attnd_save(attnd_engine* engine, attnd_bytes* reply);
/* When the GPU has no memory for the pool to grow by, a step calls `callback` on its own thread
 * before it parks anything or is refused. That may free memory, but not call the engine.
 */
void attnd_on_device_full(attnd_engine* engine, void (*callback)(void));
/* Frees the engine and its sessions. */
void attnd_close(attnd_engine* engine);

/* Any method of AttentionService that has no stream, by name, such as "CreateSession". Each also
 * gives back the memory that sessions no longer need. */
int attnd_call(attnd_engine* engine, const char* method, const char* request, size_t size,
               attnd_bytes* reply);

/* "Forward", "Backward" or "Step", with tensors that the request leaves out. A result that has no
 * place among `results` comes in the reply.
 *
 * Tensors on the GPU are used in place, by kernels on `stream`, a cudaStream_t. If all are there,
 * this returns without waiting. It is ordered after the engine's earlier calls on any stream, and
 * refused on one that is being captured. */
int attnd_compute(attnd_engine* engine, const char* method, const char* request, size_t size,
                  const attnd_tensor* inputs, size_t input_count, const attnd_tensor* results,
                  size_t result_count, void* stream, attnd_bytes* reply);

/* A "Step" that is parsed once and taken many times, each after the last, as in decoding. It must
 * store tokens, and have no tensor or buffer of its own. All of its tensors, results included, are
 * named here, on the engine's device. Only their types, shapes and strides are kept. */
int attnd_new_appender(attnd_engine* engine, const char* request, size_t size,
                       const attnd_tensor* inputs, size_t input_count, const attnd_tensor* results,
                       size_t result_count, attnd_appender** appender, attnd_bytes* reply);
/* Takes the step as attnd_compute would, and moves its positions, serials and versions on. `data`
 * has the address of each input, and then of each result. Only a refusal has a reply. */
int attnd_append(attnd_engine* engine, attnd_appender* appender, void* const* data, void* stream,
                 attnd_bytes* reply);
/* How many steps it has taken. `version` gets the one on which that entry's next step builds. */
uint64_t attnd_appended(attnd_appender* appender, size_t entry, uint64_t* version);
/* It may come after attnd_close. */
void attnd_free_appender(attnd_appender* appender);

/* Takes an ExportSessionRequest, and hands `write` the snapshot. That returns 0, or else ends it.
 */
int attnd_export(attnd_engine* engine, const char* request, size_t size,
                 int (*write)(void* context, const char* data, size_t size), void* context,
                 attnd_bytes* reply);
/* Replies with an ImportSessionResponse. `read` returns how many bytes it gave, which is 0 at the
 * snapshot's end, and negative to give up. */
int attnd_import(attnd_engine* engine, ptrdiff_t (*read)(void* context, char* data, size_t most),
                 void* context, attnd_bytes* reply);

/* The program `attnd`. It returns only if it doesn't start a server. */
int attnd_main(int argc, char** argv);

/* NOLINTEND(readability-identifier-naming) */

#ifdef __cplusplus
}
#endif

#endif /* ATTND_EMBEDDED_C_H_ */
