#include "embedded/c.h"

#include <memory>
#include <string>
#include <utility>

#include "common/bytes.h"
#include "common/text.h"
#include "embedded/dlpack.h"
#include "embedded/library.h"
#include "kernels/status_macros.h"
#include "proto/wire/status.h"
#include "server/flags.h"

// NOLINTBEGIN(readability-identifier-naming)

struct attnd_engine {
  std::unique_ptr<attnd::embedded::Library> library;
};

struct attnd_appender {
  std::unique_ptr<attnd::embedded::Appender> steps;
};

namespace {

constexpr size_t kImportChunkBytes = 2 * attnd::kMiB;

int Reply(const absl::StatusOr<absl::Cord>& outcome, attnd_bytes* reply) {
  if (reply != nullptr) {
    const std::string bytes = outcome.ok()
                                  ? std::string(*outcome)
                                  : attnd::wire::ToRefusal(outcome.status()).SerializeAsString();
    auto data = std::make_unique_for_overwrite<char[]>(bytes.size());
    bytes.copy(data.get(), bytes.size());
    *reply = {data.release(), bytes.size()};
  }
  return static_cast<int>(outcome.status().code());
}

int ReplyEmpty(const absl::Status& status, attnd_bytes* reply) {
  return status.ok() ? Reply(absl::Cord(), reply) : Reply(status, reply);
}

absl::Cord Borrowed(const char* data, size_t size) {
  return attnd::Borrow(attnd::AsBytes({data, size}));
}

attnd::KeepCurrentGpu KeepGpuFor(const attnd_engine* engine) {
  return attnd::KeepCurrentGpu(engine->library->is_on_gpu());
}

}  // namespace

void attnd_free(attnd_bytes* reply) { delete[] std::exchange(*reply, {}).data; }

int attnd_can_read(const attnd_tensor* tensor) {
  const DLDevice& device = tensor->tensor.device;
  const attnd::DeviceInfo info{.is_gpu = device.device_type == kDLCUDA, .index = device.device_id};
  return attnd::embedded::FromDlpack(*tensor, info).ok() ? 1 : 0;
}

int attnd_open(const char* const* flags, size_t count, attnd_engine** engine, attnd_bytes* reply) {
  auto library = attnd::embedded::Library::Open({flags, flags + count});
  *engine = library.ok() ? new attnd_engine{std::move(*library)} : nullptr;
  return ReplyEmpty(library.status(), reply);
}

int attnd_save(attnd_engine* engine, attnd_bytes* reply) {
  const auto keep = KeepGpuFor(engine);
  return ReplyEmpty(engine->library->Save(), reply);
}

void attnd_on_device_full(attnd_engine* engine, void (*callback)()) {
  engine->library->OnDeviceFull(callback);
}

void attnd_close(attnd_engine* engine) {
  const auto keep = KeepGpuFor(engine);
  delete engine;
}

int attnd_call(attnd_engine* engine, const char* method, const char* request, size_t size,
               attnd_bytes* reply) {
  const auto keep = KeepGpuFor(engine);
  return Reply(engine->library->Call(method, Borrowed(request, size)), reply);
}

int attnd_compute(attnd_engine* engine, const char* method, const char* request, size_t size,
                  const attnd_tensor* inputs, size_t input_count, const attnd_tensor* results,
                  size_t result_count, void* stream, attnd_bytes* reply) {
  const auto keep = KeepGpuFor(engine);
  return Reply(engine->library->Compute(method, Borrowed(request, size),
                                        {{inputs, input_count}, {results, result_count}, stream}),
               reply);
}

int attnd_new_appender(attnd_engine* engine, const char* request, size_t size,
                       const attnd_tensor* inputs, size_t input_count, const attnd_tensor* results,
                       size_t result_count, attnd_appender** appender, attnd_bytes* reply) {
  auto steps = engine->library->NewAppender(Borrowed(request, size),
                                            {{inputs, input_count}, {results, result_count}});
  *appender = steps.ok() ? new attnd_appender{std::move(*steps)} : nullptr;
  return ReplyEmpty(steps.status(), reply);
}

int attnd_append(attnd_engine* engine, attnd_appender* appender, void* const* data, void* stream,
                 attnd_bytes* reply) {
  const auto keep = KeepGpuFor(engine);
  return ReplyEmpty(engine->library->Append(*appender->steps, data, stream), reply);
}

uint64_t attnd_appended(attnd_appender* appender, size_t entry, uint64_t* version) {
  return appender->steps->Appended(entry, *version);
}

void attnd_free_appender(attnd_appender* appender) { delete appender; }

int attnd_export(attnd_engine* engine, const char* request, size_t size,
                 int (*write)(void* context, const char* data, size_t size), void* context,
                 attnd_bytes* reply) {
  const auto keep = KeepGpuFor(engine);
  const auto sink = [&](const absl::Cord& bytes) {
    for (const absl::string_view piece : bytes.Chunks()) {
      if (write(context, piece.data(), piece.size()) != 0) {
        return absl::CancelledError("The snapshot could not be written.");
      }
    }
    return absl::OkStatus();
  };
  return ReplyEmpty(engine->library->Export(Borrowed(request, size), sink), reply);
}

int attnd_import(attnd_engine* engine, ptrdiff_t (*read)(void* context, char* data, size_t most),
                 void* context, attnd_bytes* reply) {
  const auto keep = KeepGpuFor(engine);
  const auto source = [&]() -> absl::StatusOr<absl::Cord> {
    const auto [chunk, bytes] = attnd::UninitializedCord(kImportChunkBytes);
    const ptrdiff_t size = read(context, reinterpret_cast<char*>(bytes), kImportChunkBytes);
    if (size < 0) return absl::CancelledError("The snapshot could not be read.");
    return chunk.Subcord(0, size);
  };
  return Reply(engine->library->Import(source), reply);
}

int attnd_main(int argc, char** argv) { return attnd::RunProgram(argc, argv); }

// NOLINTEND(readability-identifier-naming)
