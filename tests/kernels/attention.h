// Attention problems in host memory, and how to compare their results.

#ifndef ATTND_TESTS_KERNELS_ATTENTION_H_
#define ATTND_TESTS_KERNELS_ATTENTION_H_

#include <cstdint>
#include <random>
#include <vector>

#include "gtest/gtest.h"
#include "kernels/calls.h"

namespace attnd::kernel_test {

// Normal random values that `dtype` holds exactly.
std::vector<float> Normal(int64_t count, DType dtype, std::mt19937& random);

// The relative RMS error, or half the worst error over the largest value if that is more.
double Error(const std::vector<float>& got, const std::vector<float>& want);
// The Error that conformance allows in `out`.
double Tolerance(DType dtype);
bool SameBits(const std::vector<float>& a, const std::vector<float>& b);

// A stateless call whose pointers are not used: its tensors are here, as floats.
struct Attention {
  ForwardCall call;
  std::vector<float> q;
  std::vector<float> k;
  std::vector<float> v;
  std::vector<uint8_t> block_map;
  std::vector<float> d_out;  // Empty if no gradients are wanted.
  std::vector<float> d_lse;  // May be empty.
  std::vector<float> gate;
  std::vector<float> bias;
  std::vector<float> alibi_slopes;
};

struct Gradients {
  std::vector<float> d_q;
  std::vector<float> d_k;
  std::vector<float> d_v;
  std::vector<float> d_gate;
  std::vector<float> d_bias;
};

struct Result {
  std::vector<float> out;
  std::vector<float> lse;
  Gradients gradients;  // Empty unless they were asked for.
};

// Normal random tensors that the geometry's type holds exactly.
Attention RandomAttention(const Operator& op, const Geometry& geometry,
                          const std::vector<SequenceLengths>& sequences, uint32_t seed = 1);

// Gives a block_sparse problem a random map for each sequence, or one for all.
void AddBlockMap(Attention& attention, double density, bool shared = false);

// One of the sequences, as a problem of its own, and its share of a result. Not for block_sparse.
Attention Alone(const Attention& attention, size_t sequence);
Result ShareOf(const Result& result, const Attention& attention, size_t sequence);

// Within the conformance tolerance of `dtype`: 1e-4, 2e-3 or 1e-2 for out, and a tenth for lse.
::testing::AssertionResult IsClose(const Result& got, const Result& want, DType dtype);
// Within twice that for out.
::testing::AssertionResult IsClose(const Gradients& got, const Gradients& want, DType dtype);
::testing::AssertionResult HasSameBits(const Result& got, const Result& want);

}  // namespace attnd::kernel_test

#endif  // ATTND_TESTS_KERNELS_ATTENTION_H_
