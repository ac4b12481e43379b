#ifndef ATTND_KERNELS_CPU_MEANS_H_
#define ATTND_KERNELS_CPU_MEANS_H_

#include <vector>

#include "kernels/plan/softmax/means.h"

namespace attnd::cpu {

// Takes the steps for each of the work's sequences, on all threads.
void TakeSteps(const softmax::Work& work, const std::vector<softmax::MeansStep>& steps);

}  // namespace attnd::cpu

#endif  // ATTND_KERNELS_CPU_MEANS_H_
