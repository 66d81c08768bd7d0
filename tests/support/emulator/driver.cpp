// A stand-in for the CUDA driver that runs kernels on the CPU, one cluster at a time.
//
// A thread runs until it has to wait, and the last thread runs first in every other cluster, so a
// missing barrier shows. Shared memory starts as NaN. A barrier that some threads skip is an error.
#include <string.h>
#include <ucontext.h>

#include <deque>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "host/cuda_driver.h"
#include "scheduler.h"

namespace emulator {
namespace {

constexpr unsigned STACK_BYTES = 32 * 1024;

struct Barrier {
  unsigned arrived = 0, generation = 0;

  // Returns the generation that the caller has to wait for.
  unsigned arrive(unsigned expected) {
    const unsigned next = generation + 1;
    if (++arrived == expected) arrived = 0, generation = next;
    return next;
  }
};

struct Warp {
  Barrier barrier;
  Message lanes[2][32];  // A lane can be one exchange ahead of another.
};

struct Block {
  alignas(1024) unsigned char shared[SHARED_BYTES];
  Barrier barrier, named[4];
  bool votes[2] = {};
  Warp warps[32];
};

struct Thread {
  ucontext_t context;
  unsigned rank, index, cluster_generation;
  std::function<bool()> can_run;
  std::vector<std::function<void()>> deferred;
  std::deque<decltype(deferred)> committed;
  bool done = false;
};

struct Cluster {
  void (*kernel)(const void*);
  const void* params;
  unsigned first_block, all_blocks, group, block_threads;
  std::vector<Block> blocks;
  std::vector<Thread> threads;
  Barrier barrier;
};

Cluster* cluster;
Thread* current;
ucontext_t scheduler;
const char* failure;

Block& block() { return cluster->blocks[current->rank]; }

void wait_until(std::function<bool()> condition) {
  if (condition()) return;
  current->can_run = std::move(condition);
  swapcontext(&current->context, &scheduler);
}

void wait(const Barrier& barrier, unsigned generation) {
  wait_until([&barrier, generation] { return barrier.generation >= generation; });
}

void run_thread() {
  cluster->kernel(cluster->params);
  current->done = true;
}

void run_cluster(char* stacks, unsigned shared_bytes, bool backwards) {
  const unsigned count = cluster->threads.size();
  for (Block& each : cluster->blocks) memset(each.shared, 0xff, shared_bytes);
  for (unsigned i = 0; i < count; ++i) {
    Thread& thread = cluster->threads[backwards ? count - 1 - i : i];
    thread.rank = i / cluster->block_threads, thread.index = i % cluster->block_threads;
    getcontext(&thread.context);
    thread.context.uc_stack = {stacks + i * STACK_BYTES, 0, STACK_BYTES};
    thread.context.uc_link = &scheduler;
    makecontext(&thread.context, run_thread, 0);
  }
  // Each warp runs as far as it can before the next has a turn.
  const auto advance = [](Thread* warp) {
    bool moved = false;
    for (current = warp; current < warp + 32; ++current) {
      if (current->done || (current->can_run && !current->can_run())) continue;
      moved = true, swapcontext(&scheduler, &current->context);
    }
    return moved;
  };
  for (bool moved = true; moved;) {
    moved = false;
    for (unsigned first = 0; first < count; first += 32) {
      while (advance(&cluster->threads[first])) moved = true;
    }
  }
  for (const Thread& thread : cluster->threads) {
    if (!thread.done) fail("threads wait at a barrier that others never reach");
  }
}

}  // namespace

int thread_index() { return current->index; }
unsigned block_index() { return cluster->first_block + current->rank; }
unsigned block_count() { return cluster->all_blocks; }
unsigned block_group() { return cluster->group; }
void* shared_memory() { return block().shared; }

void* in_peer(void* shared, int rank) {
  return cluster->blocks.at(rank).shared + (static_cast<unsigned char*>(shared) - block().shared);
}

const Message* exchange(const Message& mine) {
  Warp& warp = block().warps[current->index / 32];
  Message* lanes = warp.lanes[warp.barrier.generation % 2];
  lanes[current->index % 32] = mine;
  wait(warp.barrier, warp.barrier.arrive(32));
  return lanes;
}

bool block_barrier(bool vote) {
  Barrier& barrier = block().barrier;
  bool& any = block().votes[barrier.generation % 2];
  any = vote || (any && barrier.arrived);
  wait(barrier, barrier.arrive(cluster->block_threads));
  return any;
}

void cluster_arrive() {
  current->cluster_generation = cluster->barrier.arrive(cluster->threads.size());
}
void cluster_wait() { wait(cluster->barrier, current->cluster_generation); }

void named_barrier(int name, bool waits) {
  const unsigned generation = block().named[name].arrive(256);
  if (waits) wait(block().named[name], generation);
}

void wait_while_equal(const unsigned char* flag, unsigned char value) {
  wait_until([=] { return *flag != value; });
}

void defer(void (*run)(void*), void* work) {
  current->deferred.push_back([=] { run(work); });
}
void commit() { current->committed.push_back(std::exchange(current->deferred, {})); }

void run_committed(unsigned groups_left) {
  for (auto& groups = current->committed; groups.size() > groups_left; groups.pop_front()) {
    for (const auto& work : groups.front()) work();
  }
}

void fail(const char* message) { failure = message; }

}  // namespace emulator

extern "C" {

int cuLaunchKernelEx(const cuda::LaunchConfig* config, void (*kernel)(const void*), void** params,
                     void**) {
  using namespace emulator;
  unsigned size = 1;
  for (unsigned i = 0; i < config->attribute_count; ++i) {
    if (config->attributes[i].id == cuda::CLUSTER_DIMENSION) size = config->attributes[i].value[0];
  }
  const unsigned threads = config->block[0];
  const bool valid = config->grid[0] && config->grid[0] % size == 0 && size <= 8 && threads <= 1024;
  failure = valid ? nullptr : "invalid launch configuration";
  const std::unique_ptr<char[]> stacks(new char[size * threads * STACK_BYTES]);
  for (unsigned group = 0; group < config->grid[1]; ++group) {
    for (unsigned first = 0; first < config->grid[0] && !failure; first += size) {
      Cluster running{kernel, params[0], first, config->grid[0], group, threads};
      running.blocks.resize(size);
      running.threads.resize(size * threads);
      cluster = &running;
      run_cluster(stacks.get(), std::max(config->shared_bytes, 48u * 1024), first / size % 2);
    }
  }
  return failure != nullptr;
}

int cuTensorMapEncodeTiled(emulator::TensorMap* map, int, unsigned, char* address,
                           const long long* sizes, const long long* byte_strides,
                           const unsigned* box) {
  *map = {address, {}, {2}, {int(box[0]), int(box[1])}};
  bool valid = size_t(address) % 16 == 0 && box[1] <= 256;
  for (int axis = 0; axis < 5; ++axis) valid &= (map->sizes[axis] = sizes[axis]) > 0;
  for (int axis = 1; axis < 5; ++axis)
    valid &= (map->byte_strides[axis] = byte_strides[axis - 1]) % 16 == 0;
  emulator::failure = "invalid tensor map";
  return !valid;
}

int cuGetErrorString(int, const char** message) { return *message = emulator::failure, 0; }
int cuCtxPushCurrent_v2(void*) { return 0; }
int cuCtxPopCurrent_v2(void**) { return 0; }
}
