// Scans on the CPU, in fp32. A thread takes one head of one sequence at a time.

#ifndef ATTND_KERNELS_CPU_SCAN_H_
#define ATTND_KERNELS_CPU_SCAN_H_

#include <cstddef>
#include <cstdint>

#include "kernels/plan/recurrent/problem.h"

namespace attnd::cpu {

void ScanForward(const recurrent::Problem& problem);

int64_t ScanWorkspaceBytes(const recurrent::Problem& problem);
void ScanBackward(const recurrent::Problem& problem, std::byte* workspace);

}  // namespace attnd::cpu

#endif  // ATTND_KERNELS_CPU_SCAN_H_
