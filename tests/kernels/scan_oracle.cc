#include "tests/kernels/scan_oracle.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace attnd::kernel_test {
namespace {

using Vector = std::vector<double>;
using Matrix = std::vector<Vector>;

double Dot(const Vector& a, const Vector& b) {
  return std::transform_reduce(a.begin(), a.end(), b.begin(), 0.0);
}

void AddTo(Vector& sum, double factor, const Vector& x) {
  for (size_t i = 0; i < x.size(); ++i) sum[i] += factor * x[i];
}

Vector Product(Vector a, const Vector& b) {
  for (size_t i = 0; i < a.size(); ++i) a[i] *= b[i];
  return a;
}

// One value head of one sequence. The columns of its state are independent, and go one at a time.
class ScannedHead {
 public:
  ScannedHead(const Scan& scan, int64_t sequence, int64_t first_token, int32_t head,
              std::map<std::string, Vector>& results)
      : scan_(scan),
        g_(scan.geometry),
        delta_(std::get_if<DeltaRule>(&scan.op.kind)),
        linear_(std::holds_alternative<Linear>(scan.op.kind)),
        scale_(linear_ ? 1 : scan.op.scale.value_or(std::pow(g_.key_dim, -0.5))),
        tokens_(scan.lengths[sequence]),
        columns_(g_.value_dim + (linear_ ? 1 : 0)),
        first_state_((sequence * g_.value_heads + head) * g_.key_dim * columns_),
        first_token_(first_token),
        head_(head),
        results_(results) {
    for (int32_t t = 0; t < tokens_; ++t) {
      q_.push_back(Features(Input("q", t)));
      k_.push_back(Features(Input("k", t)));
      v_.push_back(Input("v", t));
      v_.back().resize(columns_, 1);
      beta_.push_back(delta_ != nullptr ? Input("beta", t)[0] : 1);
      Vector decay = Input("g", t);
      decay.resize(g_.key_dim, decay.empty() ? 0 : decay[0]);
      for (double& x : decay) x = std::exp(x);
      decay_.push_back(decay);
    }
  }

  void Run() {
    Matrix read(tokens_, Vector(columns_));
    for (int32_t c = 0; c < columns_; ++c) {
      Vector s = StateColumn("initial_state", c);
      for (int32_t t = 0; t < tokens_; ++t) {
        Step(t, c, s);
        read[t][c] = Dot(s, q_[t]);
      }
      SetStateColumn("state", c, s);
    }
    Matrix d_read;
    for (int32_t t = 0; t < tokens_; ++t) {
      const double divisor = linear_ ? std::max(read[t].back(), 1e-6) : 1 / scale_;
      Vector out(read[t].begin(), read[t].begin() + g_.value_dim);
      for (double& x : out) x /= divisor;
      AddResult("out", t, out);
      Vector d = Input("d_out", t);
      for (double& x : d) x /= divisor;
      if (linear_) d.push_back(read[t].back() >= 1e-6 ? -Dot(d, out) : 0);
      d_read.push_back(d);
    }
    if (scan_.inputs.contains("d_out")) Differentiate(d_read);
  }

 private:
  // The offset and the length of this head's part of a token.
  std::pair<int64_t, int64_t> Part(const std::string& name, int32_t t) const {
    const int32_t heads = name.ends_with('q')   ? g_.query_heads
                          : name.ends_with('k') ? g_.key_heads
                                                : g_.value_heads;
    const int64_t dim = scan_.Width(name) / heads;
    return {((first_token_ + t) * heads + head_ * heads / g_.value_heads) * dim, dim};
  }

  // Zeros if it is absent.
  Vector Input(const std::string& name, int32_t t) const {
    const auto [offset, dim] = Part(name, t);
    if (!scan_.inputs.contains(name)) return Vector(dim);
    const auto first = scan_.inputs.at(name).begin() + offset;
    return {first, first + dim};
  }

  // A value for each key channel adds up to one if the tensor has just one.
  void AddResult(const std::string& name, int32_t t, const Vector& values) {
    if (!results_.contains(name)) return;
    const auto [offset, dim] = Part(name, t);
    Vector& result = results_[name];
    for (size_t i = 0; i < values.size(); ++i) result[offset + (dim == 1 ? 0 : i)] += values[i];
  }

  Vector StateColumn(const std::string& name, int32_t c) const {
    Vector s(g_.key_dim);
    if (!scan_.inputs.contains(name)) return s;
    const std::vector<float>& state = scan_.inputs.at(name);
    for (int32_t i = 0; i < g_.key_dim; ++i) s[i] = state[first_state_ + i * columns_ + c];
    return s;
  }

  void SetStateColumn(const std::string& name, int32_t c, const Vector& s) {
    if (!results_.contains(name)) return;
    Vector& state = results_[name];
    for (int32_t i = 0; i < g_.key_dim; ++i) state[first_state_ + i * columns_ + c] = s[i];
  }

  bool normalises_qk() const { return delta_ != nullptr && delta_->normalize_qk; }

  Vector Features(Vector x) const {
    const double length = normalises_qk() ? std::sqrt(Dot(x, x) + 1e-6) : 1;
    for (double& each : x) each = !linear_ ? each / length : each > 0 ? each + 1 : std::exp(each);
    return x;
  }

  Vector ThroughFeatures(const Vector& x, Vector d) const {
    const double length = std::sqrt(Dot(x, x) + 1e-6);
    const double along = Dot(x, d);
    for (size_t i = 0; i < x.size(); ++i) {
      if (linear_ && x[i] <= 0) d[i] *= std::exp(x[i]);
      if (normalises_qk()) d[i] = d[i] / length - x[i] * along / (length * length * length);
    }
    return d;
  }

  // Returns what beta multiplied.
  double Step(int32_t t, int32_t c, Vector& s) const {
    s = Product(std::move(s), decay_[t]);
    const double news = v_[t][c] - (delta_ != nullptr ? Dot(s, k_[t]) : 0);
    AddTo(s, beta_[t] * news, k_[t]);
    return news;
  }

  void Differentiate(const Matrix& d_read) {
    Matrix d_q(tokens_, Vector(g_.key_dim)), d_k = d_q, d_g = d_q;
    Matrix d_v(tokens_, Vector(columns_));
    Vector d_beta(tokens_), news(tokens_), decayed;
    Matrix s(tokens_ + 1);
    for (int32_t c = 0; c < columns_; ++c) {
      s[0] = StateColumn("initial_state", c);
      for (int32_t t = 0; t < tokens_; ++t) {
        s[t + 1] = s[t];
        news[t] = Step(t, c, s[t + 1]);
      }
      Vector d_s = StateColumn("d_state", c);
      for (int32_t t = tokens_ - 1; t >= 0; --t) {
        AddTo(d_q[t], d_read[t][c], s[t + 1]);
        AddTo(d_s, d_read[t][c], q_[t]);
        AddTo(d_k[t], beta_[t] * news[t], d_s);
        const double d_written = Dot(d_s, k_[t]);
        d_beta[t] += news[t] * d_written;
        d_v[t][c] = beta_[t] * d_written;
        decayed = s[t];
        decayed = Product(std::move(decayed), decay_[t]);
        if (delta_ != nullptr) {
          AddTo(d_k[t], -d_v[t][c], decayed);
          AddTo(d_s, -d_v[t][c], k_[t]);
        }
        for (int32_t i = 0; i < g_.key_dim; ++i) d_g[t][i] += d_s[i] * decayed[i];
        d_s = Product(std::move(d_s), decay_[t]);
      }
      SetStateColumn("d_initial_state", c, d_s);
    }
    for (int32_t t = 0; t < tokens_; ++t) {
      d_v[t].resize(g_.value_dim);
      AddResult("d_q", t, ThroughFeatures(Input("q", t), d_q[t]));
      AddResult("d_k", t, ThroughFeatures(Input("k", t), d_k[t]));
      AddResult("d_v", t, d_v[t]);
      AddResult("d_g", t, d_g[t]);
      AddResult("d_beta", t, {d_beta[t]});
    }
  }

  const Scan& scan_;
  const ScanGeometry& g_;
  const DeltaRule* const delta_;
  const bool linear_;
  const double scale_;
  const int32_t tokens_;
  const int32_t columns_;
  const int64_t first_state_;
  const int64_t first_token_;
  const int32_t head_;
  std::map<std::string, Vector>& results_;
  Matrix q_, k_, v_, decay_;
  Vector beta_;
};

}  // namespace

Tensors Oracle(const Scan& scan) {
  std::map<std::string, Vector> exact;
  exact["state"].resize(scan.lengths.size() * scan.Width("state"));
  if (scan.inputs.contains("q")) exact["out"].resize(scan.inputs.at("v").size());
  for (const auto& [name, values] : scan.inputs) {
    if (scan.inputs.contains("d_out") && !name.starts_with("d_")) {
      exact["d_" + name].resize(values.size());
    }
  }
  int64_t first_token = 0;
  for (int64_t sequence = 0; sequence < std::ssize(scan.lengths); ++sequence) {
    for (int32_t head = 0; head < scan.geometry.value_heads; ++head) {
      ScannedHead(scan, sequence, first_token, head, exact).Run();
    }
    first_token += scan.lengths[sequence];
  }
  Tensors results;
  for (const auto& [name, values] : exact) results[name].assign(values.begin(), values.end());
  return results;
}

}  // namespace attnd::kernel_test
