// Linear attention, a token at a time: S = decay * S + outer(k, u) and output = scale * q S, where
// u = beta * (v - k (decay * S)), or without DELTA beta * v.
//
// The columns of a head's state are independent, and stay in registers. A block takes COLUMNS of
// them. PARTS lanes share two columns, each with every PARTS-th run of four rows. The block stages
// TOKENS tokens at a time, a warp for each, and then walks through them.
// Constants: T, Decay, Beta, State, Out, Boundary, KEY_WIDTH, VALUE_WIDTH, GROUP (the heads that
// share a key), BY_CHANNEL, NORMALISES, DELTA, TOKENS, THREADS.

constexpr int PARTS = 8, COLUMNS = 2 * THREADS / PARTS;
constexpr int RUNS = (KEY_WIDTH + 4 * PARTS - 1) / (4 * PARTS), ROWS = RUNS * 4 * PARTS;
constexpr int STRIPS = (VALUE_WIDTH + COLUMNS - 1) / COLUMNS;
static_assert(ROWS == 32 * RUNS && COLUMNS <= 32);

// [batch, token, head, channel], or for a state [sequence, head, row, column].
template <class Element>
struct FourAxes {
  GLOBAL Element* data;
  Index strides[4];

  FK_FUNCTION GLOBAL Element& at(Index a, Index b, Index c, Index d) const {
    return data[a * strides[0] + b * strides[1] + c * strides[2] + d * strides[3]];
  }
};

struct Params {
  FourAxes<const T> query, key, value;
  FourAxes<const Decay> log_decay;
  FourAxes<const Beta> beta;
  FourAxes<const State> first_state;  // Null for zeros.
  FourAxes<Out> output;
  FourAxes<float> last_state;
  Row<const Boundary> boundaries;  // Null unless the sequences are packed.
  Index sequences, tokens, heads;
  Real scale, eps;
};

struct Token {
  alignas(16) float query[ROWS];
  float key[ROWS], decay[BY_CHANNEL ? ROWS : 4], value[COLUMNS];
  float beta, query_key;
};

struct Shared {
  Token tokens[TOKENS];
};

// The block's part of the problem.
struct Work {
  const Params& p;
  int first_column, head, sequence, batch;
  Index start, end;

  FK_FUNCTION Work(const Params& p, u32 block) : p(p), start(0), end(p.tokens) {
    first_column = block % STRIPS * COLUMNS, block /= STRIPS;
    head = block % u32(p.heads), batch = sequence = block / u32(p.heads);
    if (!p.boundaries.data) return;
    batch = 0;
    start = p.boundaries.data[sequence * p.boundaries.step];
    end = p.boundaries.data[(sequence + 1) * p.boundaries.step];
    const bool starts_well = sequence ? start >= 0 : start == 0;
    const bool ends_well = sequence + 1 < p.sequences ? end <= p.tokens : end == p.tokens;
    if (starts_well && ends_well && start <= end) return;
    fail("the boundaries do not rise from 0 to the number of tokens");
    start = end = 0;
  }

  // A whole warp calls this. Rows and columns past the ends are zeros.
  FK_FUNCTION void stage(SHARED Token& to, Index token, int lane) const {
    float q[RUNS], k[RUNS], query_squares = 0.0f, key_squares = 0.0f, products = 0.0f;
    FK_UNROLL
    for (int i = 0; i < RUNS; ++i) {
      const int row = 32 * i + lane, nearest = smaller(row, KEY_WIDTH - 1);
      q[i] = row < KEY_WIDTH ? to_float(p.query.at(batch, token, head / GROUP, nearest)) : 0.0f;
      k[i] = row < KEY_WIDTH ? to_float(p.key.at(batch, token, head / GROUP, nearest)) : 0.0f;
      if (BY_CHANNEL) to.decay[row] = expf(to_float(p.log_decay.at(batch, token, head, nearest)));
      query_squares += q[i] * q[i], key_squares += k[i] * k[i], products += q[i] * k[i];
    }
    const float key_factor = NORMALISES ? inverse_root(lane_sum<32>(key_squares) + p.eps) : 1.0f;
    const float query_factor =
        (NORMALISES ? inverse_root(lane_sum<32>(query_squares) + p.eps) : 1.0f) * p.scale;
    products = lane_sum<32>(products);
    FK_UNROLL
    for (int i = 0; i < RUNS; ++i) {
      to.query[32 * i + lane] = q[i] * query_factor;
      to.key[32 * i + lane] = k[i] * key_factor;
    }
    const int column = smaller(first_column + lane, VALUE_WIDTH - 1);
    if (lane < COLUMNS) to.value[lane] = to_float(p.value.at(batch, token, head, column));
    if (lane) return;
    if (!BY_CHANNEL) to.decay[0] = expf(to_float(p.log_decay.at(batch, token, head, 0)));
    to.beta = to_float(p.beta.at(batch, token, head, 0));
    to.query_key = products * query_factor * key_factor;
  }
};

// A lane's rows of two columns of the state.
struct Columns {
  const int part, first;  // The latter among the block's columns.
  float state[4 * RUNS][2];

  FK_FUNCTION explicit Columns(int thread) : part(thread % PARTS), first(thread / PARTS * 2) {}

  FK_FUNCTION int row(int i) const { return i / 4 * 4 * PARTS + 4 * part + i % 4; }

  // Reading after the write is reading before it, plus (q . k) u. So one pass makes both sums.
  FK_FUNCTION void advance(SHARED const Token& token, float* outputs) {
    float keys[4 * RUNS], predicted[2] = {}, read[2] = {};
    FK_UNROLL
    for (int i = 0; i < 4 * RUNS; i += 4) {
      const auto q = load<4>(token.query + row(i)), k = load<4>(token.key + row(i));
      const auto decay = load<4>(token.decay + (BY_CHANNEL ? row(i) : 0));
      FK_UNROLL
      for (int n = 0; n < 8; ++n) {
        const int j = n / 2, column = n % 2;
        const float decayed = state[i + j][column] *= decay[BY_CHANNEL ? j : 0];
        keys[i + j] = k[j];
        predicted[column] += k[j] * decayed;
        read[column] += q[j] * decayed;
      }
    }
    FK_UNROLL
    for (int column = 0; column < 2; ++column) {
      const float known = DELTA ? lane_sum<PARTS>(predicted[column]) : 0.0f;
      const float written = token.beta * (token.value[first + column] - known);
      outputs[column] = lane_sum<PARTS>(read[column]) + token.query_key * written;
      FK_UNROLL
      for (int i = 0; i < 4 * RUNS; ++i) state[i][column] += keys[i] * written;
    }
  }
};

FK_KERNEL(linear_attention, THREADS, 1) {
  FK_SHARED(Shared, shared);
  const int thread = thread_index();
  release_successor();
  wait_for_predecessors();
  const Work work(p, block_index());
  Columns own(thread);
  const int column = work.first_column + own.first;
  const auto exists = [&](int n) {
    return own.row(n / 2) < KEY_WIDTH && column + n % 2 < VALUE_WIDTH;
  };
  FK_UNROLL
  for (int n = 0; n < 8 * RUNS; ++n) {
    float given = 0.0f;
    if (p.first_state.data && exists(n))
      given = to_float(p.first_state.at(work.sequence, work.head, own.row(n / 2), column + n % 2));
    own.state[n / 2][n % 2] = given;
  }

  for (Index first = work.start; first < work.end; first += TOKENS) {
    const int count = smaller<Index>(TOKENS, work.end - first);
    barrier();  // The tokens before these have been used.
    FK_UNROLL
    for (int turn = 0; turn < TOKENS; turn += THREADS / 32) {
      const int i = turn + thread / 32;
      work.stage(shared.tokens[i], first + smaller(i, count - 1), thread % 32);
    }
    barrier();
    for (int i = 0; i < count; ++i) {
      float outputs[2];
      own.advance(shared.tokens[i], outputs);
      if (own.part < 2 && column + own.part < VALUE_WIDTH) {
        p.output.at(work.batch, first + i, work.head, column + own.part) =
            from_float<Out>(own.part ? outputs[1] : outputs[0]);
      }
    }
  }

  FK_UNROLL
  for (int n = 0; n < 8 * RUNS; ++n) {
    if (exists(n))
      p.last_state.at(work.sequence, work.head, own.row(n / 2), column + n % 2) =
          own.state[n / 2][n % 2];
  }
}
