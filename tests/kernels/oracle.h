#ifndef ATTND_TESTS_KERNELS_ORACLE_H_
#define ATTND_TESTS_KERNELS_ORACLE_H_

#include "tests/kernels/attention.h"

namespace attnd::kernel_test {

// The definition of each operator, one query and one key at a time, in double. It shares no code
// with the kernels. It gives gradients if the problem has a d_out.
Result Oracle(const Attention& attention);

}  // namespace attnd::kernel_test

#endif  // ATTND_TESTS_KERNELS_ORACLE_H_
