#include "server/engine/session_tensors.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/bytes.h"
#include "common/safetensors_header.h"
#include "common/text.h"
#include "kernels/calls.h"
#include "kernels/status_macros.h"

namespace attnd {
namespace {

// Parts are moved in runs of about this size, or one at a time if they are larger.
constexpr int64_t kRunBytes = 2 * kMiB;
constexpr int64_t kRunPages = 4096;

std::string TensorName(size_t layer, const char* name) {
  return absl::StrCat("layers.", layer, ".", name);
}

void AddPagedTensors(size_t index, const LayerInfo& layer, std::vector<SessionTensor>& all) {
  const auto& g = std::get<Geometry>(layer.spec.geometry);
  const int64_t pages = HeldPages(layer.spec, layer.progress);
  if (pages == 0) return;
  // `row` is the shape of what each token and head has.
  const auto add = [&](const char* name, int64_t offset, const char* dtype, const Shape& row,
                       int64_t token_bytes) {
    Shape shape = {pages, g.kv_heads, kPageTokens};
    shape.insert(shape.end(), row.begin(), row.end());
    all.push_back({.name = TensorName(index, name),
                   .dtype = dtype,
                   .shape = shape,
                   .layer = index,
                   .pages = static_cast<size_t>(pages),
                   .offset = offset,
                   .part_bytes = token_bytes * kPageTokens * g.kv_heads,
                   .first_padded = static_cast<size_t>(pages - 1),
                   .row_bytes = token_bytes * kPageTokens,
                   .used_bytes = token_bytes * layer.progress.TokensInLastPage()});
  };
  const char* element = g.is_int8() ? "U8" : SafetensorsName(g.dtype);
  add("keys", g.PageKeys(0), element, {g.key_dim}, g.PageKeyStride());
  if (!g.is_latent()) add("values", g.PageValues(0), element, {g.value_dim}, g.PageValueStride());
  if (g.is_int8()) {
    constexpr DType kScale = DType::kBFloat16;
    add("key_scales", g.PageKeyScales(0), SafetensorsName(kScale), {}, SizeOf(kScale));
    add("value_scales", g.PageValueScales(0), SafetensorsName(kScale), {}, SizeOf(kScale));
  }
  if (!std::holds_alternative<Hierarchical>(layer.spec.op.kind)) return;
  const int64_t row_bytes = g.PageMean(1) - g.PageMean(0);
  all.push_back({.name = TensorName(index, "means"),
                 .dtype = SafetensorsName(DType::kFloat32),
                 .shape = {pages, g.kv_heads, row_bytes / 4},
                 .layer = index,
                 .pages = static_cast<size_t>(pages),
                 .offset = g.PageMean(0),
                 .part_bytes = g.kv_heads * row_bytes,
                 .row_bytes = row_bytes,
                 .used_bytes = int64_t{4} * g.key_dim});
}

void AddStateTensors(size_t index, const LayerInfo& layer, std::vector<SessionTensor>& all) {
  const auto& g = std::get<ScanGeometry>(layer.spec.geometry);
  const Operator& op = layer.spec.op;
  const auto add = [&](const char* name, size_t slot) {
    all.push_back({.name = TensorName(index, name),
                   .dtype = SafetensorsName(DType::kFloat32),
                   .shape = {g.value_heads, g.key_dim, StateColumns(op, g)},
                   .layer = index,
                   .first_page = slot,
                   .pages = 1,
                   .part_bytes = StateBytes(op, g),
                   .first_padded = 1});
  };
  if (layer.progress.SavesStartState()) add("start_state", 0);
  if (layer.progress.SavesEndState()) add("end_state", 1);
}

// Calls move(first, pages) for each run of the tensor's parts.
template <typename Move>
absl::Status ForEachRun(const SessionTensor& tensor, const SessionState& session, Move move) {
  const auto pages = session.layers[tensor.layer].pages().subspan(tensor.first_page, tensor.pages);
  const size_t most = std::clamp<int64_t>(kRunBytes / tensor.part_bytes, 1, kRunPages);
  for (size_t first = 0; first < pages.size(); first += most) {
    ATTND_RETURN_IF_ERROR(move(first, pages.subspan(first, most)));
  }
  return absl::OkStatus();
}

}  // namespace

std::vector<SessionTensor> TensorsOf(const std::vector<LayerInfo>& layers) {
  std::vector<SessionTensor> all;
  for (size_t i = 0; i < layers.size(); ++i) {
    (IsRecurrent(layers[i].spec.op) ? AddStateTensors : AddPagedTensors)(i, layers[i], all);
  }
  return all;
}

absl::Status ReadTensor(const SessionTensor& tensor, const SessionState& session, Pager& pager,
                        ByteSink sink) {
  return ForEachRun(tensor, session, [&](size_t first, PageIds pages) {
    const auto [run, bytes] = UninitializedCord(pages.size() * tensor.part_bytes);
    const absl::Status read = pager.copier().Read(pages, tensor.offset, tensor.part_bytes, bytes);
    if (absl::IsDataLoss(read)) return InSession(read, session, static_cast<int32_t>(tensor.layer));
    ATTND_RETURN_IF_ERROR(read);
    const size_t unpadded = (std::max(tensor.first_padded, first) - first) * tensor.part_bytes;
    for (size_t row = unpadded; row < run.size(); row += tensor.row_bytes) {
      std::fill(bytes + row + tensor.used_bytes, bytes + row + tensor.row_bytes, std::byte{0});
    }
    return sink(run);
  });
}

absl::Status WriteTensor(const SessionTensor& tensor, const SessionState& session,
                         const PageSet& filled, Pager& pager, TakeBytes take) {
  return ForEachRun(tensor, session, [&](size_t /*first*/, PageIds pages) {
    std::vector<PageId> wanted;
    absl::Cord run;
    for (const PageId page : pages) {
      ATTND_ASSIGN_OR_RETURN(absl::Cord part, take(tensor.part_bytes));
      if (filled.contains(page)) continue;
      wanted.push_back(page);
      run.Append(std::move(part));
    }
    return pager.Write(wanted, tensor.offset, run);
  });
}

}  // namespace attnd
