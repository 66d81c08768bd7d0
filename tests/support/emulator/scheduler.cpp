// Runs kernels on the CPU, one cluster at a time.
//
// A thread runs until it has to wait, and the last thread runs first in every other cluster, so a
// missing barrier shows. Shared memory starts as NaN. A barrier that some threads skip is an error.
#include "scheduler.h"

#include <setjmp.h>
#include <string.h>
#include <ucontext.h>

#include <deque>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "launch.h"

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

struct Exchange {
  Barrier barrier;
  Message lanes[2][64];  // A lane can be one exchange ahead of another.
};

struct Block {
  alignas(1024) unsigned char shared[SHARED_BYTES];
  Barrier barrier, named[16];
  bool votes[2] = {};
  Exchange warps[32], waves[16];
};

struct Thread {
  char* stack;
  jmp_buf context;  // Unlike swapcontext(), jumping makes no system call.
  unsigned rank, index, cluster_generation;
  std::function<bool()> can_run;
  std::vector<std::function<void()>> deferred;
  std::deque<decltype(deferred)> committed;
  bool started = false, done = false;
};

struct Cluster {
  const std::function<void()>& kernel;
  unsigned first_block, all_blocks, group, block_threads;
  Block* blocks;
  std::vector<Thread> threads;
  Barrier barrier;
};

Cluster* cluster;
Thread* current;
jmp_buf scheduler;
const char* failure;
bool abandoned;

Block& block() { return cluster->blocks[current->rank]; }

void wait_until(std::function<bool()> condition) {
  if (condition()) return;
  current->can_run = std::move(condition);
  if (!_setjmp(current->context)) _longjmp(scheduler, 1);
}

void wait(const Barrier& barrier, unsigned generation) {
  wait_until([&barrier, generation] { return barrier.generation >= generation; });
}

void run_thread() {
  cluster->kernel();
  current->done = true;
  _longjmp(scheduler, 1);
}

[[gnu::noinline]] void resume() {
  if (_setjmp(scheduler)) return;
  if (std::exchange(current->started, true)) _longjmp(current->context, 1);
  ucontext_t start;
  getcontext(&start);
  start.uc_stack = {current->stack, 0, STACK_BYTES};
  makecontext(&start, run_thread, 0);
  setcontext(&start);
}

void run_cluster(char* stacks, bool backwards) {
  const unsigned count = cluster->threads.size();
  for (unsigned i = 0; i < count; ++i) {
    Thread& thread = cluster->threads[backwards ? count - 1 - i : i];
    thread.rank = i / cluster->block_threads, thread.index = i % cluster->block_threads;
    thread.stack = stacks + i * STACK_BYTES;
  }
  // Each warp runs as far as it can before the next has a turn.
  const auto advance = [](Thread* warp) {
    bool moved = false;
    for (current = warp; current < warp + 32 && !abandoned; ++current) {
      if (current->done || (current->can_run && !current->can_run())) continue;
      moved = true, resume();
    }
    return moved;
  };
  // So does each pair of warps, which as a wave of 64 may wait for each other.
  const auto advance_pair = [&](unsigned first) {
    bool moved = false;
    for (unsigned warp = first; warp < first + 64 && warp < count; warp += 32) {
      while (advance(&cluster->threads[warp])) moved = true;
    }
    return moved;
  };
  for (bool moved = true; moved;) {
    moved = false;
    for (unsigned first = 0; first < count; first += 64) {
      while (advance_pair(first)) moved = true;
    }
  }
  for (const Thread& thread : cluster->threads) {
    if (!thread.done && !abandoned) fail("threads wait at a barrier that others never reach");
  }
}

}  // namespace

int thread_index() { return current->index; }
unsigned block_threads() { return cluster->block_threads; }
unsigned block_index() { return cluster->first_block + current->rank; }
unsigned block_count() { return cluster->all_blocks; }
unsigned block_group() { return cluster->group; }
void* shared_memory() { return block().shared; }

void* in_peer(void* shared, int rank) {
  if (rank * cluster->block_threads >= cluster->threads.size()) abandon("there is no such peer");
  return cluster->blocks[rank].shared + (static_cast<unsigned char*>(shared) - block().shared);
}

const Message* exchange(Message mine, int width) {
  Exchange& among = (width == 32 ? block().warps : block().waves)[current->index / width];
  Message* lanes = among.lanes[among.barrier.generation % 2];
  lanes[current->index % width] = mine;
  wait(among.barrier, among.barrier.arrive(width));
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

void named_barrier(int name, unsigned threads, bool waits) {
  const unsigned generation = block().named[name].arrive(threads);
  if (waits) wait(block().named[name], generation);
}

void wait_for_count(const unsigned* counter, unsigned count) {
  wait_until([=] { return *counter >= count; });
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

void abandon(const char* message) {
  failure = message, abandoned = true;
  _longjmp(scheduler, 1);
}

const char* launch(const Grid& grid, const void* code, std::function<void()> kernel) {
  const unsigned size = grid.cluster, threads = size * grid.threads;
  if (!grid.blocks || grid.blocks % size || size > 8 || grid.threads > 1024 || grid.threads % 32)
    return "invalid launch configuration";
  const std::unique_ptr<char[]> stacks(new char[threads * STACK_BYTES]);
  const std::unique_ptr<Block[]> blocks(new Block[size]);
  begin_watching(code, {stacks.get(), threads * STACK_BYTES},
                 {reinterpret_cast<char*>(blocks.get()), size * sizeof(Block)});
  failure = nullptr, abandoned = false;
  for (unsigned group = 0; group < grid.block_groups; ++group) {
    for (unsigned first = 0; first < grid.blocks && !failure; first += size) {
      Cluster running{kernel, first, grid.blocks, group, grid.threads, blocks.get()};
      running.threads.resize(threads);
      cluster = &running;
      for (unsigned rank = 0; rank < size; ++rank)
        memset((new (&blocks[rank]) Block)->shared, 0xff, grid.shared_bytes);
      const Range statics = statics_of(code);
      if (!grid.shared_bytes) memset(statics.begin, 0xff, statics.bytes);
      run_cluster(stacks.get(), first / size % 2);
    }
  }
  return failure;
}

}  // namespace emulator
