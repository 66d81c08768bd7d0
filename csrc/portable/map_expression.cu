// result = expression(inputs), element by element: the elementwise templates.
//
// A thread steps along both groups of axes, and loads X_AT_ONCE by Y_AT_ONCE vectors before it uses
// any. In the 1-D template all axes are in x.
// Constants: THREADS_X, THREADS_Y, X_AT_ONCE, Y_AT_ONCE, and those of the headers.
#include "portable/templates/operands.h"
#include "portable/templates/thread_mapping.h"

constexpr int THREADS = THREADS_X * THREADS_Y;

struct Params {
  Operands operands;
  Shares x, y;
};

FK_KERNEL(map_expression, THREADS, 1) {
  constexpr int AT_ONCE = X_AT_ONCE * Y_AT_ONCE;
  const u32 groups_x = p.x.groups, own = thread_index();
  // A warp is a patch of 8 by 4 if it can be, which reads a transposed input in whole sectors too.
  constexpr u32 LANES_X = THREADS_X % 8 == 0 && THREADS_Y % 4 == 0 ? 8 : THREADS_X;
  const u32 own_x = own / (LANES_X * THREADS_Y) * LANES_X + own % LANES_X;
  const u32 own_y = own / LANES_X % THREADS_Y;
  const ThreadMapping<THREADS_X> xs(p.operands.xs.count, p.x.longest, block_index() % groups_x,
                                    own_x);
  const ThreadMapping<THREADS_Y> ys(p.operands.ys.count, p.y.longest, block_index() / groups_x,
                                    own_y);
  release_successor();
  wait_for_predecessors();

  FK_NO_UNROLL
  for (u32 y = ys.first; y < ys.end; y += Y_AT_ONCE * ys.STEP) {
    FK_NO_UNROLL
    for (u32 x = xs.first; x < xs.end; x += X_AT_ONCE * xs.STEP) {
      Values values[AT_ONCE];
      FK_UNROLL
      for (int i = 0; i < AT_ONCE; ++i)
        p.operands.read(values[i], xs.at(x, i % X_AT_ONCE), ys.at(y, i / X_AT_ONCE));
      FK_UNROLL
      for (int i = 0; i < AT_ONCE; ++i) {
        float results[VECTOR];
        FK_UNROLL
        for (int n = 0; n < VECTOR; ++n) results[n] = p.operands.evaluate(values[i], n);
        if (xs.has(x, i % X_AT_ONCE) && ys.has(y, i / X_AT_ONCE))
          p.operands.write<VECTOR>(results, xs.at(x, i % X_AT_ONCE), ys.at(y, i / X_AT_ONCE));
      }
    }
  }
}
