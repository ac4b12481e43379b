// Runs a problem on a backend. Memory that the kernels should not read, or have yet to write, is
// NaN.

#ifndef ATTND_TESTS_KERNELS_RUN_H_
#define ATTND_TESTS_KERNELS_RUN_H_

#include <vector>

#include "kernels/backend.h"
#include "tests/kernels/attention.h"

namespace attnd::kernel_test {

Result RunForward(Backend& backend, const Attention& attention);

// A forward call, and then a backward one from its results.
Result RunBackward(Backend& backend, const Attention& attention);

// As sessions would: one step stores the history in shuffled pages, those that have left the window
// are dropped, and a second step brings the queries, their own keys, and any `sink_k`.
Result RunPaged(Backend& backend, const Attention& attention,
                const std::vector<float>& sink_k = {});

}  // namespace attnd::kernel_test

#endif  // ATTND_TESTS_KERNELS_RUN_H_
