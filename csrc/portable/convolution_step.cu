// One token of a short causal convolution, which moves its history on. A thread for each channel.
// Constants: THREADS, and those of the header.
#include "portable/recurrence/convolution.h"

struct Params {
  Convolution convolution;
  GLOBAL T* output;
  Index channels, elements;
};

FK_KERNEL(convolution_step, THREADS, 1) {
  const Index element = Index(block_index()) * THREADS + thread_index();
  const int batch = element / p.channels, channel = element % p.channels;
  release_successor();
  wait_for_predecessors();
  if (element >= p.elements) return;
  Window window;
  window.load_past(p.convolution, batch, channel);
  p.output[element] = window.result(p.convolution, batch, channel);
  window.shift(p.convolution, batch, channel);
}
