// What an emulated thread can ask of the scheduler in driver.cpp.
#pragma once

namespace emulator {

constexpr unsigned SHARED_BYTES = 48 * 1024;

struct Message {
  unsigned words[6];
};

int thread_index();
unsigned block_index();
unsigned block_group();
void* shared_memory();
void* in_peer(void* shared, int rank);

// Waits for the whole warp, and returns what each of its lanes has sent.
const Message* exchange(const Message& mine);
// Returns whether any thread of the block voted true.
bool block_barrier(bool vote);
void cluster_arrive();
void cluster_wait();

void fail(const char* message);

}  // namespace emulator
