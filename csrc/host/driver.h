// What the launcher asks of a GPU driver, which is opened at run time.
#pragma once

#include <dlfcn.h>

#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

using Words = std::vector<std::int64_t>;

struct Launch {
  std::uintptr_t function;
  unsigned blocks, block_groups, threads, cluster, shared_bytes;
  bool dependent;  // PDL: whether it may start before the launch in front has ended.
  Words words;     // The kernel's Params, with offsets where its pointers go.
  std::vector<std::pair<std::size_t, std::size_t>> pointers;  // (word, buffer)
  std::vector<std::size_t> tensor_maps;                       // The words at which they start.

  void fill(Words& params, const Words& buffers) const {
    params = words;
    for (const auto& [word, buffer] : pointers) params.at(word) += buffers.at(buffer);
  }
};

// A list of launches that a driver takes in one call. It is for one thread at a time.
class Graph {
 public:
  virtual ~Graph() = default;

  // Returns false, with nothing launched, if the list must be launched one by one.
  virtual bool launch(const Words& buffers, std::uintptr_t stream) = 0;
};

class Driver {
 public:
  explicit Driver(const std::string& path) : library_(dlopen(path.c_str(), RTLD_NOW)) {
    if (!library_) throw std::runtime_error(dlerror());
  }
  virtual ~Driver() = default;

  // Makes the kernels' device current while it lives: the thread may have another, or none.
  class Scope {
   public:
    explicit Scope(const Driver& driver) : driver_(driver), previous_(driver.enter()) {}
    Scope(const Scope&) = delete;
    ~Scope() { driver_.leave(previous_); }

   private:
    const Driver& driver_;
    const int previous_;
  };

  // `params` are the launch's words with its pointers filled in.
  virtual void launch(const Launch& launch, Words& params, std::uintptr_t stream) const = 0;

  // Null if the driver has no graphs. The driver and the launches must outlive it.
  virtual std::unique_ptr<Graph> graph_of(const std::vector<Launch>&) const { return nullptr; }

 protected:
  bool has(const char* name) const { return dlsym(library_, name); }

  template <class Function>
  void find(const char* name, Function*& function) const {
    function = reinterpret_cast<Function*>(dlsym(library_, name));
    if (!function) throw std::runtime_error(std::string("the GPU's driver has no ") + name);
  }

  void check(int status) const {
    if (status == 0) return;
    const char* message = describe(status);
    throw std::runtime_error(std::string("the GPU's driver reported to fusedk: ") +
                             (message ? message : "unknown error"));
  }

 private:
  virtual int enter() const = 0;
  virtual void leave(int previous) const = 0;
  virtual const char* describe(int status) const = 0;

  void* library_;
};
