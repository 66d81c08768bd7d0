// What a thread of an emulated H100 can ask of scheduler.cpp.
#pragma once

#include "threads.h"

namespace emulator {

constexpr unsigned SHARED_BYTES = 227 * 1024;

// What the stand-in driver makes of a tensor map. Axes are innermost first.
struct alignas(64) TensorMap {
  char* address;
  long long sizes[5], byte_strides[5];
  int box[2];
};

void* shared_memory();
void* in_peer(void* shared, int rank);

void cluster_arrive();
void cluster_wait();
void named_barrier(int name, unsigned threads, bool waits);
void wait_for_count(const unsigned* counter, unsigned count);
void wait_while_equal(const unsigned char* flag, unsigned char value);

// A thread's asynchronous work, in groups. Plain pointers spare kernels the standard headers.
void defer(void (*run)(void*), void* work);
void commit();
void run_committed(unsigned groups_left);

template <class Work>
void defer(Work work) {
  defer([](void* mine) { (*static_cast<Work*>(mine))(), delete static_cast<Work*>(mine); },
        new Work(work));
}

}  // namespace emulator
