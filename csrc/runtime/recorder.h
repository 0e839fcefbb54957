#pragma once

#include <cstdint>

namespace tpu::runtime {

// Stands for a stream of ops, which is what a cut takes. Each thread records its own, so that its
// programs do not depend on how far the other threads happen to have got.
using Recorder = uint64_t;

// Has the ops of the threads that have ended. Any cut takes them.
inline constexpr Recorder kNobody = 0;
inline constexpr Recorder kEverybody = ~Recorder{0};

// Only PyTorch knows for which thread an autograd thread works, so the layer above says who is
// recording. Until it does, all threads are one recorder.
void identify_recorders_with(Recorder (*identify)());
Recorder current_recorder();

}  // namespace tpu::runtime
