// What feeds mma() from compute capability 8.0 on: cp.async into shared memory, and ldmatrix.
#pragma once

// Copies sixteen bytes without waiting, or stores zeros if they are not `present`.
FK_FUNCTION void copy_vector(void* shared, const void* address, bool present) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
               "l"(address), "r"(present ? 16 : 0)
               : "memory");
}

FK_FUNCTION void copy_word(void* shared, const void* address) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(shared)),
               "l"(address)
               : "memory");
}

FK_FUNCTION void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until no more than PENDING of this thread's committed groups are unfinished.
template <int PENDING>
FK_FUNCTION void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

#define FK_LDMATRIX(how)                                                                 \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])          \
               : "r"(shared_address(row))                                                \
               : "memory")

// Loads four 8 x 8 fragments. Lane l gives the address of row l % 8 of fragment l / 8.
template <bool TRANSPOSED>
FK_FUNCTION void load_fragments(u32 (&words)[4], const void* row) {
  if constexpr (TRANSPOSED) {
    FK_LDMATRIX(".trans");
  } else {
    FK_LDMATRIX("");
  }
}
