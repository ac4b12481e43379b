#ifndef ATTND_KERNELS_CPU_BACKWARD_H_
#define ATTND_KERNELS_CPU_BACKWARD_H_

#include "kernels/plan/softmax/backward_work.h"

namespace attnd::cpu {

// The three passes of a backward launch, on all threads. It makes no lists.
void Backward(const softmax::BackwardWork& work);

}  // namespace attnd::cpu

#endif  // ATTND_KERNELS_CPU_BACKWARD_H_
