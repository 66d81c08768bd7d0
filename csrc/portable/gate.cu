// An activation or a gate in a pass of its own, or if BACKWARD its gradients. Training needs the
// GEMMs' results, which an epilogue would not keep. A thread has one vector of the result.
// Constants: GATED, INTERLEAVED, BACKWARD, RANK, VECTORS, VECTOR, THREADS, Out, and the
// functions activation_of(), gradient_of_first() and gradient_of_second().
#include "portable/rows.h"

struct Params {
  Shape shape;
  // With no gate the first is the activation's argument. If INTERLEAVED both are the packed rows.
  Rows<const Out> first, second;
  Rows<Out> of_first, of_second;
  Rows<Out> y;  // If BACKWARD, its gradient, which is read.
};

FK_KERNEL(gate, THREADS, 1) {
  const Index item = Index(block_from_end()) * THREADS + thread_index();
  release_successor();
  wait_for_predecessors();
  if (item / VECTORS >= p.shape.rows) return;

  const Place place = p.shape.locate(item / VECTORS);
  const int channel = item % VECTORS * VECTOR;
  const int first = INTERLEAVED ? 2 * channel : channel, second = first + INTERLEAVED * VECTOR;
  Pack<Out, VECTOR> given[2] = {p.first.at(place).load<VECTOR>(first)}, incoming = {};
  if (GATED) given[1] = p.second.at(place).load<VECTOR>(second);
  if (BACKWARD) incoming = p.y.at(place).load<VECTOR>(channel);

  float y[VECTOR], gradients[2 * VECTOR];
  FK_UNROLL
  for (int i = 0; i < VECTOR; ++i) {
    const int g = INTERLEAVED ? 2 * i : i, u = INTERLEAVED ? g + 1 : VECTOR + i;
    const float gate = given[g / VECTOR][g % VECTOR], up = given[u / VECTOR][u % VECTOR];
    y[i] = activation_of(gate, up);
    gradients[g] = gradient_of_first(gate, up, incoming[i]);
    gradients[u] = gradient_of_second(gate, up, incoming[i]);
  }
  if (!BACKWARD) p.y.at(place).store(channel, Pack<Out, VECTOR>::of(y));
  if (BACKWARD) p.of_first.at(place).store(first, Pack<Out, VECTOR>::of(gradients));
  if (BACKWARD && GATED)
    p.of_second.at(place).store(second, Pack<Out, VECTOR>::of(gradients + VECTOR));
}
