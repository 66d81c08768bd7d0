// Stands in for csrc/ampere/fragments.h. A vector is copied only when it is awaited.
#pragma once

inline void copy_vector(void* shared, const void* address, bool present) {
  if ((size_t(shared) | size_t(address)) % 16) fail("misaligned copy");
  emulator::defer([=] { present ? memcpy(shared, address, 16) : memset(shared, 0, 16); });
}

inline void copy_word(void* shared, const void* address) { memcpy(shared, address, 4); }
inline void commit_copies() { emulator::commit(); }
template <int PENDING>
void await_copies() {
  emulator::run_committed(PENDING);
}

template <bool TRANSPOSED>
void load_fragments(u32 (&words)[4], const void* row) {
  if (size_t(row) % 16) fail("misaligned fragment");
  const u32* own = static_cast<const u32*>(row);
  const emulator::Message* rows = emulator::exchange({own[0], own[1], own[2], own[3]});
  const int g = thread_index() % 32 / 4, t = thread_index() % 4;
  for (int i = 0; i < 4; ++i, rows += 8) {
    words[i] = TRANSPOSED
                   ? zip_halves(rows[2 * t].words[g / 2], rows[2 * t + 1].words[g / 2], g % 2)
                   : rows[g].words[t];
  }
}
