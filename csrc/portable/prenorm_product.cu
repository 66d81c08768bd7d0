// a b^T and the sums of a's squares, for bfloat16 a [M, K] and float32 b with so few rows
// that reading a is all the cost.
//
// A block takes ROWS rows and one split of K, and each warp TILES times 16 of those rows.
// Four lanes share a row. They hold STEP of its channels in registers, while the next are on their
// way. b passes through shared memory, for tensor cores as the three bfloat16 terms that add up to
// it, so nothing is rounded.
// Constants: COLUMNS (rows of b, padded), WARPS, TILES, STEP, UNIT, RESIDENT_BLOCKS, TENSOR_CORES.

constexpr int THREADS = 32 * WARPS, ROWS = 16 * TILES * WARPS, VECTORS = STEP / 32;
constexpr int B_VECTORS = ceil_div(COLUMNS * STEP / 4, THREADS);

using Vector = Pack<bf16, 8>;

struct Params {
  GLOBAL const bf16* a;
  GLOBAL const float* b;
  Index a_stride, b_stride, rows, columns, depth;
  Index splits, pieces;  // Each of the caller's splits of K is split again so many ways.
  GLOBAL float* products;
  GLOBAL float* squares;
};

// Both cores have `accumulators` for the rows lane / 4 and lane / 4 + 8 of each tile, and
// publish(), which calls `put(row, column, sum)` once in the warp for each sum.
template <class Term>
struct TensorCore {
  // The padding puts the two rows that a quarter of a warp reads in different banks.
  struct alignas(16) Shared {
    Term terms[3][COLUMNS][STEP + 32];
  };
  float accumulators[TILES][COLUMNS / 2] = {};

  static FK_FUNCTION void stage(SHARED Shared& shared, int column, int k, Pack<float, 4> b) {
    FK_UNROLL
    for (int term = 0; term < 3; ++term) {
      const auto bits = [&](int i) { return float_as_bits(bf16_term(b[i], term)); };
      store<4>(shared.terms[term][column] + k,
               {{zip_halves(bits(0), bits(1), true), zip_halves(bits(2), bits(3), true)}});
    }
  }

  // A sum does not depend on the order of its terms, so both operands go in as they lie. Tensor
  // cores round towards zero, which would bias a long sum, so they get only short ones.
  FK_FUNCTION void multiply(const Vector (&a)[2 * TILES], SHARED Shared& shared, int k, int lane) {
    FK_UNROLL
    for (int column = 0; column < COLUMNS; column += 8) {
      float partial[TILES][4] = {};
      FK_UNROLL
      for (int term = 2; term >= 0; --term) {
        const Pack<Term, 8> b = load<8>(shared.terms[term][column + lane / 4] + k);
        FK_UNROLL
        for (int n = 0; n < 2 * TILES; ++n) {
          const int tile = n % TILES, i = n / TILES * 2;
          const u32* upper = a[2 * tile].words + i;
          const u32* lower = a[2 * tile + 1].words + i;
          mma<Term>(partial[tile], {upper[0], lower[0], upper[1], lower[1]},
                    {b.words[i], b.words[i + 1]});
        }
      }
      FK_UNROLL
      for (int n = 0; n < 4 * TILES; ++n)
        accumulators[n / 4][column / 2 + n % 4] += partial[n / 4][n % 4];
    }
  }

  template <class Put>
  FK_FUNCTION void publish(int lane, Put put) const {
    FK_UNROLL
    for (int i = 0; i < TILES * COLUMNS / 2; ++i) {
      const int tile = i / (COLUMNS / 2), n = i % (COLUMNS / 2);
      put(2 * tile + n / 2 % 2, n / 4 * 8 + lane % 4 * 2 + n % 2, accumulators[tile][n]);
    }
  }
};

struct ScalarCore {
  struct alignas(16) Shared {
    float b[COLUMNS][STEP];
  };
  float accumulators[2 * TILES][COLUMNS] = {};

  static FK_FUNCTION void stage(SHARED Shared& shared, int column, int k, Pack<float, 4> b) {
    store<4>(shared.b[column] + k, b);
  }

  FK_FUNCTION void multiply(const Vector (&a)[2 * TILES], SHARED Shared& shared, int k, int) {
    FK_UNROLL
    for (int n = 0; n < 2 * COLUMNS; ++n) {
      const Pack<float, 4> b = load<4>(shared.b[n / 2] + k + n % 2 * 4);
      FK_UNROLL
      for (int i = 0; i < 8 * TILES; ++i)
        accumulators[i / 4][n / 2] += a[i / 4][n % 2 * 4 + i % 4] * b[i % 4];
    }
  }

  template <class Put>
  FK_FUNCTION void publish(int lane, Put put) const {
    FK_UNROLL
    for (int i = 0; i < 2 * TILES * COLUMNS; ++i) {
      const float sum = lane_sum<4>(accumulators[i / COLUMNS][i % COLUMNS]);
      if (i % 4 == lane % 4) put(i / COLUMNS, i % COLUMNS, sum);
    }
  }
};

using Core = Choose<TENSOR_CORES, TensorCore<bf16>, ScalarCore>::Type;
using Shared = Core::Shared;

FK_KERNEL(prenorm_product, THREADS, RESIDENT_BLOCKS) {
  FK_SHARED(Shared, shared);
  const int lane = thread_index() % 32, lane_k = lane % 4 * 8;
  const u32 all_pieces = p.splits * p.pieces, piece = block_index() % all_pieces;
  const Index first_row =
      Index(block_index() / all_pieces) * ROWS + thread_index() / 32 * 16 * TILES + lane / 4;
  const auto bound = [&](u32 index) {
    return smaller<int>(index * ceil_div<u32>(p.depth, UNIT) / all_pieces * UNIT, p.depth);
  };
  const int start = bound(piece), end = bound(piece + 1), b_k = thread_index() % (STEP / 4) * 4;
  const auto b_column = [&](int i) { return (i * THREADS + thread_index()) / (STEP / 4); };
  release_successor();
  wait_for_predecessors();

  // Past the last row or column this reads the last again; those results are not stored.
  Vector next_a[VECTORS][2 * TILES];
  Pack<float, 4> next_b[B_VECTORS];
  const auto fetch = [&](int k) {
    FK_UNROLL
    for (int i = 0; i < B_VECTORS; ++i) {
      GLOBAL const float* b = p.b + smaller<int>(b_column(i), p.columns - 1) * p.b_stride + b_k;
      next_b[i] = k + b_k < end ? load<4>(b + k) : Pack<float, 4>{};
    }
    FK_UNROLL
    for (int row = 0; row < 2 * TILES; ++row) {
      GLOBAL const bf16* a = p.a + smaller(first_row + 8 * row, p.rows - 1) * p.a_stride + lane_k;
      FK_UNROLL
      for (int v = 0; v < VECTORS; ++v) {
        next_a[v][row] = Vector{};
        if (k + lane_k + 32 * v < end) load_streaming(next_a[v][row].words, a + k + 32 * v);
      }
    }
  };

  Core core;
  float squares[2 * TILES] = {};
  fetch(start);
  FK_NO_UNROLL
  for (int k = start; k < end; k += STEP) {
    FK_UNROLL
    for (int i = 0; i < B_VECTORS; ++i) {
      if (b_column(i) < COLUMNS) Core::stage(shared, b_column(i), b_k, next_b[i]);
    }
    Vector a[VECTORS][2 * TILES];
    FK_UNROLL
    for (int row = 0; row < 2 * TILES; ++row) {
      float partial = 0.0f;
      FK_UNROLL
      for (int v = 0; v < VECTORS; ++v) {
        a[v][row] = next_a[v][row];
        FK_UNROLL
        for (int i = 0; i < 8; ++i) partial += a[v][row][i] * a[v][row][i];
      }
      squares[row] += partial;
    }
    fetch(k + STEP);
    barrier();
    FK_UNROLL
    for (int v = 0; v < VECTORS; ++v) core.multiply(a[v], shared, 32 * v + lane_k, lane);
    barrier();  // Every warp has read this step's b.
  }

  const Index first_result = piece * p.rows + first_row;
  core.publish(lane, [&](int row, int column, float sum) {
    if (first_row + 8 * row < p.rows && column < p.columns)
      p.products[(first_result + 8 * row) * p.columns + column] = sum;
  });
  FK_UNROLL
  for (int row = 0; row < 2 * TILES; ++row) {
    const float sum = lane_sum<4>(squares[row]);
    if (lane % 4 == 0 && first_row + 8 * row < p.rows) p.squares[first_result + 8 * row] = sum;
  }
}
