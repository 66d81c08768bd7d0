// Moves the labels that are not ignored to the front, in order, so that the layer before a loss
// works on those tokens alone. One block does it all.
// Constants: THREADS.
constexpr int WARPS = THREADS / 32;

struct Params {
  Row<const Index> labels;
  GLOBAL Index* compact;  // The rest are ignored.
  GLOBAL int* sources;    // The token in each place, or -1.
  GLOBAL int* places;     // The place of each token, or -1.
  GLOBAL int* counts;     // Of the tokens in each chunk of places.
  Index tokens, ignore_index, chunks, chunk_rows;
};

struct Shared {
  int of_warp[WARPS];
};

FK_KERNEL(compact_labels, THREADS, 1) {
  FK_SHARED(Shared, shared);
  const int warp = thread_index() / 32, lane = thread_index() % 32;
  const int run = ceil_div<int>(p.tokens, THREADS) * 32, begin = warp * run;
  const int end = smaller<int>(begin + run, p.tokens);
  const auto label_of = [&](int token) {
    return token < end ? p.labels.data[token * p.labels.step] : p.ignore_index;
  };
  release_successor();
  wait_for_predecessors();

  int own = 0, before = 0, total = 0;
  for (int first = begin; first < end; first += 32)
    own += count_bits(ballot(label_of(first + lane) != p.ignore_index));
  if (lane == 0) shared.of_warp[warp] = own;
  barrier();
  for (int w = 0; w < WARPS; ++w)
    before += w < warp ? shared.of_warp[w] : 0, total += shared.of_warp[w];

  for (int token = begin + lane; token - lane < end; token += 32) {
    const Index label = label_of(token);
    const bool counts = label != p.ignore_index;
    const u32 lanes = ballot(counts);
    const int place = before + count_bits(lanes & ((1u << lane) - 1));
    before += count_bits(lanes);
    if (counts) p.compact[place] = label, p.sources[place] = token;
    if (token < end) p.places[token] = counts ? place : -1;
    if (token < end && token >= total) p.compact[token] = p.ignore_index, p.sources[token] = -1;
  }
  for (int chunk = thread_index(); chunk < p.chunks; chunk += THREADS) {
    const Index left = total - chunk * p.chunk_rows;
    p.counts[chunk] = left < 0 ? 0 : smaller(left, p.chunk_rows);
  }
}
