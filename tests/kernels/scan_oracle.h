// What a scan computes, slowly and in double precision. It shares no code with the kernels.

#ifndef ATTND_TESTS_KERNELS_SCAN_ORACLE_H_
#define ATTND_TESTS_KERNELS_SCAN_ORACLE_H_

#include "tests/kernels/scan.h"

namespace attnd::kernel_test {

// "state", "out" if there is a "q", and each input's gradient if there is a "d_out".
Tensors Oracle(const Scan& scan);

}  // namespace attnd::kernel_test

#endif  // ATTND_TESTS_KERNELS_SCAN_ORACLE_H_
