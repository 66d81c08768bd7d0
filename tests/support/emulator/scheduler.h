// What an emulated thread can ask of the scheduler in driver.cpp.
#pragma once

namespace emulator {

constexpr unsigned SHARED_BYTES = 227 * 1024;

struct Message {
  unsigned words[6];
};

// What the stand-in driver makes of a tensor map. Axes are innermost first.
struct alignas(64) TensorMap {
  char* address;
  long long sizes[5], byte_strides[5];
  int box[2];
};

int thread_index();
unsigned block_index();
unsigned block_count();
unsigned block_group();
void* shared_memory();
void* in_peer(void* shared, int rank);

// Waits for the whole warp, and returns what each of its lanes has sent.
const Message* exchange(const Message& mine);
// Returns whether any thread of the block voted true.
bool block_barrier(bool vote);
void cluster_arrive();
void cluster_wait();
// A barrier for two warpgroups.
void named_barrier(int name, bool waits);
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

void fail(const char* message);

}  // namespace emulator
