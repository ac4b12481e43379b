#include "tests/kernels/scan.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "kernels/types/tensor.h"
#include "tests/kernels/arena.h"
#include "tests/kernels/attention.h"

namespace attnd::kernel_test {
namespace {

bool IsState(const std::string& name) { return absl::EndsWith(name, "state"); }

// "q" for "q" and for "d_q".
std::string Stem(const std::string& name) {
  return absl::StartsWith(name, "d_") ? name.substr(2) : name;
}

int64_t Floats(const Scan& scan, const std::string& name) {
  const int64_t tokens = std::accumulate(scan.lengths.begin(), scan.lengths.end(), int64_t{0});
  return scan.Width(name) * (IsState(name) ? std::ssize(scan.lengths) : tokens);
}

// A scan's tensors on a device.
class Placed {
 public:
  Placed(Backend& backend, const Scan& scan, const ScanOptions& options)
      : backend_(backend), arena_(backend), scan_(scan), options_(options) {}

  void Forward(Tensors& results) {
    ScanCall call = Call();
    ExpectOk(backend_.Admit(call));
    if (scan_.inputs.contains("q")) call.tensors.out = Output("out");
    if (options_.final_states) {
      auto* state = reinterpret_cast<float*>(Output("state"));
      for (size_t n = 0; n < call.sequences.size(); ++n) {
        call.sequences[n].final_state = state + n * scan_.Width("state");
      }
    }
    ExpectOk(backend_.Scan(call));
    Collect(results);
  }

  void Backward(Tensors& results) {
    const auto gradient = [&](const std::string& name) {
      return scan_.inputs.contains(name) ? Output("d_" + name) : nullptr;
    };
    ScanBackwardCall call{
        .forward = Call(),
        .gradients = {.d_out = Input("d_out"),
                      .d_state = reinterpret_cast<const float*>(Input("d_state")),
                      .d_q = gradient("q"),
                      .d_k = gradient("k"),
                      .d_v = gradient("v"),
                      .d_g = gradient("g"),
                      .d_beta = gradient("beta"),
                      .d_initial_state = reinterpret_cast<float*>(gradient("initial_state"))}};
    call.workspace = arena_.Nans(backend_.WorkspaceBytes(call).value());
    ExpectOk(backend_.Backward(call));
    Collect(results);
  }

 private:
  int64_t Bytes(const std::string& name) const {
    return Floats(scan_, name) * SizeOf(scan_.TypeOf(name));
  }

  std::byte* Room(const std::string& name) {
    const int64_t shift = options_.misalign_states && IsState(name) ? sizeof(float) : 0;
    return arena_.Nans(shift + Bytes(name) * options_.copies) + shift;
  }

  const std::byte* Input(const std::string& name) {
    if (!scan_.inputs.contains(name)) return nullptr;
    const std::vector<float>& values = scan_.inputs.at(name);
    std::vector<std::byte> bytes(Bytes(name));
    FromFloats(values.data(), std::ssize(values), scan_.TypeOf(name), bytes.data());
    std::byte* memory = Room(name);
    arena_.CopyNow(memory, bytes.data(), Bytes(name));
    for (int64_t done = 1; done < options_.copies; done *= 2) {
      arena_.CopyNow(memory + done * Bytes(name), memory,
                     std::min(done, options_.copies - done) * Bytes(name));
    }
    return memory;
  }

  std::byte* Output(const std::string& name) { return outputs_[name] = Room(name); }

  void Collect(Tensors& results) {
    for (const auto& [name, memory] : outputs_) {
      results[name] = arena_.Get(memory + (options_.copies - 1) * Bytes(name), Floats(scan_, name),
                                 scan_.TypeOf(name));
    }
  }

  ScanCall Call() {
    ScanCall call{.op = scan_.op,
                  .geometry = scan_.geometry,
                  .tensors = {Input("q"), Input("k"), Input("v"), Input("g"), Input("beta")}};
    const auto* states = reinterpret_cast<const float*>(Input("initial_state"));
    const int64_t width = scan_.Width("state");
    call.sequences.resize(scan_.lengths.size() * options_.copies);
    for (size_t n = 0; n < call.sequences.size(); ++n) {
      const size_t original = n % scan_.lengths.size();
      call.sequences[n].tokens = scan_.lengths[original];
      if (states == nullptr) continue;
      const float* state = &scan_.inputs.at("initial_state")[original * width];
      if (std::any_of(state, state + width, [](float x) { return x != 0; })) {
        call.sequences[n].initial_state = states + n * width;
      }
    }
    return call;
  }

  Backend& backend_;
  Arena arena_;
  const Scan& scan_;
  const ScanOptions options_;
  std::map<std::string, std::byte*> outputs_;
};

// Which of a tensor's elements is furthest from what was wanted.
std::string Worst(const std::vector<float>& got, const std::vector<float>& want, int64_t width) {
  if (got.size() != want.size()) return absl::StrCat(got.size(), " values for ", want.size());
  size_t worst = 0;
  for (size_t i = 0; i < want.size() && !std::isnan(got[worst]); ++i) {
    if (!(std::abs(got[i] - want[i]) <= std::abs(got[worst] - want[worst]))) worst = i;
  }
  return absl::StrFormat("[%d][%d] is %g for %g", worst / width, worst % width, got[worst],
                         want[worst]);
}

}  // namespace

int64_t Scan::Width(const std::string& name) const {
  const ScanGeometry& g = geometry;
  const std::string stem = Stem(name);
  if (IsState(stem)) return StateBytes(op, g) / 4;
  if (stem == "q") return g.query_heads * g.key_dim;
  if (stem == "k") return g.key_heads * g.key_dim;
  if (stem == "g") return g.value_heads * g.gate_dim();
  return g.value_heads * (stem == "beta" ? 1 : g.value_dim);
}

DType Scan::TypeOf(const std::string& name) const {
  if (IsState(name)) return DType::kFloat32;
  if (Stem(name) == "g") return geometry.g_dtype;
  return Stem(name) == "beta" ? geometry.beta_dtype : geometry.dtype;
}

std::string Scan::Describe() const {
  const ScanGeometry& g = geometry;
  const auto* delta = std::get_if<DeltaRule>(&op.kind);
  return absl::StrFormat("%s%s, gate of %d, %s, heads %d/%d/%d, dims %d x %d, lengths %s",
                         KindName(op), delta != nullptr && !delta->normalize_qk ? " (raw)" : "",
                         g.gate_dim(), DTypeName(g.dtype), g.query_heads, g.key_heads,
                         g.value_heads, g.key_dim, g.value_dim,
                         absl::StrJoin(absl::MakeSpan(lengths).subspan(0, 12), " "));
}

void Scan::FillToken(const std::string& name, int64_t token, float value) {
  std::fill_n(inputs.at(name).begin() + token * Width(name), Width(name), value);
}

void Scan::Round(const std::string& name) {
  std::vector<float>& values = inputs.at(name);
  std::vector<std::byte> bytes(values.size() * SizeOf(TypeOf(name)));
  FromFloats(values.data(), std::ssize(values), TypeOf(name), bytes.data());
  ToFloats(TypeOf(name), bytes.data(), std::ssize(values), values.data());
}

Scan RandomScan(const Operator& op, const ScanGeometry& geometry,
                const std::vector<int32_t>& lengths, uint32_t seed) {
  Scan scan{op, geometry, lengths};
  std::mt19937 random(seed);
  // Drawing is slow, so a large tensor repeats. The period is prime, so its rows still differ.
  const auto draw = [&](const std::string& name, auto shape) {
    constexpr int64_t kPeriod = 100'003;
    const int64_t count = Floats(scan, name);
    std::vector<float>& values = scan.inputs[name];
    values = Normal(std::min(count, kPeriod), DType::kFloat32, random);
    scan.Change(name, shape);
    values.resize(count);
    for (int64_t i = kPeriod; i < count; ++i) values[i] = values[i - kPeriod];
  };
  const auto normal = [](float x) { return x; };
  const auto uniform = [](float x) { return std::erfc(x / std::sqrt(2.F)) / 2; };

  const auto* delta = std::get_if<DeltaRule>(&op.kind);
  for (const char* name : {"q", "v", "d_out", "d_state"}) draw(name, normal);
  // The delta rule diverges if keys are much longer than 1, and a normaliser is never negative.
  const bool short_keys = delta != nullptr && !delta->normalize_qk;
  draw("k", [&](float x) { return short_keys ? x / std::sqrt(2.F * geometry.key_dim) : x; });
  const bool normalises = std::holds_alternative<Linear>(op.kind);
  draw("initial_state", [&](float x) { return normalises ? 20 * uniform(x) : x; });
  if (geometry.gate != Gate::kNone) draw("g", [&](float x) { return -0.02F * uniform(x); });
  if (delta != nullptr) draw("beta", uniform);
  return scan;
}

Scan Without(Scan scan, const std::vector<std::string>& names) {
  for (const std::string& name : names) scan.inputs.erase(name);
  return scan;
}

Tensors Slice(const Scan& scan, const Tensors& tensors, size_t sequence, int32_t first,
              int32_t count) {
  first = std::accumulate(scan.lengths.begin(), scan.lengths.begin() + sequence, first);
  Tensors slices;
  for (const auto& [name, values] : tensors) {
    const auto from = values.begin() + scan.Width(name) * (IsState(name) ? sequence : first);
    slices[name].assign(from, from + scan.Width(name) * (IsState(name) ? 1 : count));
  }
  return slices;
}

Tensors RunScan(Backend& backend, const Scan& scan, const ScanOptions& options) {
  Tensors results;
  Placed(backend, scan, options).Forward(results);
  if (scan.inputs.contains("d_out")) Placed(backend, scan, options).Backward(results);
  return results;
}

::testing::AssertionResult IsClose(const Tensors& got, const Tensors& want, const Scan& scan) {
  std::string faults;
  for (const auto& [name, values] : want) {
    const int allowance = name == "d_g" ? 4 : name == Stem(name) ? 1 : 2;
    const double limit = Tolerance(scan.geometry.dtype) * allowance;
    const double error = Error(got.at(name), values);
    if (error <= limit) continue;
    absl::StrAppendFormat(&faults, "\n  %s is off by %.1e, over %.0e: %s", name, error, limit,
                          Worst(got.at(name), values, scan.Width(name)));
  }
  return ::testing::AssertionResult(faults.empty()) << scan.Describe() << faults;
}

::testing::AssertionResult HasSameBits(const Tensors& got, const Tensors& want) {
  std::string faults;
  for (const auto& [name, values] : want) {
    if (SameBits(got.at(name), values)) continue;
    absl::StrAppendFormat(&faults, "\n  %s differs by %.1e", name, Error(got.at(name), values));
  }
  return ::testing::AssertionResult(faults.empty()) << faults;
}

}  // namespace attnd::kernel_test
