// Scans in host memory: how to make one, run it on a backend, and judge its results.

#ifndef ATTND_TESTS_KERNELS_SCAN_H_
#define ATTND_TESTS_KERNELS_SCAN_H_

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "gtest/gtest.h"
#include "kernels/backend.h"

namespace attnd::kernel_test {

// By their names in the API. Those of states hold all the sequences', back to back.
using Tensors = std::map<std::string, std::vector<float>>;

// Without "q" it only stores. With "d_out" its results have gradients too.
struct Scan {
  Operator op;
  ScanGeometry geometry;
  std::vector<int32_t> lengths;
  Tensors inputs;

  // The floats that a token has in this tensor, or a sequence if it is a state.
  int64_t Width(const std::string& name) const;
  DType TypeOf(const std::string& name) const;
  std::string Describe() const;

  // Sets each element to `f` of it, rounded to the tensor's type.
  template <typename F>
  void Change(const std::string& name, F f) {
    for (float& x : inputs.at(name)) x = f(x);
    Round(name);
  }
  void FillToken(const std::string& name, int64_t token, float value);
  void Round(const std::string& name);
};

// With every input, "initial_state", "d_out" and "d_state" among them. The decay is slow, since a
// fast one erases the carried state and hides faults in it.
Scan RandomScan(const Operator& op, const ScanGeometry& geometry,
                const std::vector<int32_t>& lengths, uint32_t seed = 1);

Scan Without(Scan scan, const std::vector<std::string>& names);

// The tokens [first, first + count) of one sequence, with that sequence's states.
Tensors Slice(const Scan& scan, const Tensors& tensors, size_t sequence, int32_t first,
              int32_t count);

struct ScanOptions {
  bool final_states = true;
  bool misalign_states = false;  // To a float and no more.
  // The call has the scan's sequences this many times over, and the results are the last copy's.
  int32_t copies = 1;
};

// Memory that the kernels have yet to write is NaN. An initial state of zeros is passed as null.
Tensors RunScan(Backend& backend, const Scan& scan, const ScanOptions& options = {});

// Each of `want`, within conformance's tolerance for that tensor and the scan's type.
::testing::AssertionResult IsClose(const Tensors& got, const Tensors& want, const Scan& scan);
::testing::AssertionResult HasSameBits(const Tensors& got, const Tensors& want);

}  // namespace attnd::kernel_test

#endif  // ATTND_TESTS_KERNELS_SCAN_H_
