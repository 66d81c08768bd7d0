// Runs a list of kernel launches from one Python call. Links neither libtorch nor a GPU driver.
#include <dlfcn.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstdint>
#include <cstring>
#include <memory>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "cuda_driver.h"

namespace py = pybind11;

namespace {

// The CUDA driver, with the context in which the kernels were loaded.
class Driver {
 public:
  Driver(const std::string& path, std::uintptr_t context) : context_(context) {
    void* library = dlopen(path.c_str(), RTLD_NOW);
    if (!library) throw std::runtime_error(dlerror());
    find(library, "cuLaunchKernelEx", launch_);
    find(library, "cuTensorMapEncodeTiled", encode_);
    find(library, "cuCtxPushCurrent_v2", push_context_);
    find(library, "cuCtxPopCurrent_v2", pop_context_);
    find(library, "cuGetErrorString", error_string_);
  }

  // Makes the context current while it lives: the thread may have another device's, or none.
  class Scope {
   public:
    explicit Scope(const Driver& driver) : driver_(driver) {
      driver.check(driver.push_context_(driver.context_));
    }
    Scope(const Scope&) = delete;
    ~Scope() {
      std::uintptr_t popped;
      driver_.pop_context_(&popped);
    }

   private:
    const Driver& driver_;
  };

  void launch(const cuda::LaunchConfig& config, std::uintptr_t function, void* params) const {
    check(launch_(&config, function, &params, nullptr));
  }

  // Turns sixteen words into the tensor map that they describe: an address, five sizes, four byte
  // strides and a box's two sizes, all innermost first. A box's row is 64 or 128 bytes.
  void encode(std::int64_t* words) const {
    const unsigned box[] = {unsigned(words[10]), unsigned(words[11]), 1, 1, 1};
    const unsigned steps[] = {1, 1, 1, 1, 1};
    cuda::TensorMap map;
    check(encode_(&map, cuda::UINT16, 5, words[0], words + 1, words + 6, box, steps,
                  cuda::NO_INTERLEAVE, box[0] == 64 ? cuda::SWIZZLE_128 : cuda::SWIZZLE_64,
                  cuda::PROMOTE_256, cuda::FILL_ZERO));
    std::memcpy(words, &map, sizeof(map));
  }

 private:
  template <class Function>
  static void find(void* library, const char* name, Function*& function) {
    function = reinterpret_cast<Function*>(dlsym(library, name));
    if (!function) throw std::runtime_error(std::string("the CUDA driver has no ") + name);
  }

  void check(int status) const {
    if (status == 0) return;
    const char* message = nullptr;
    error_string_(status, &message);
    throw std::runtime_error(std::string("fusedk could not launch a kernel: ") +
                             (message ? message : "unknown error"));
  }

  std::uintptr_t context_;
  cuda::LaunchKernel* launch_;
  cuda::EncodeTensorMap* encode_;
  cuda::PushContext* push_context_;
  cuda::PopContext* pop_context_;
  cuda::GetErrorString* error_string_;
};

struct Launch {
  std::uintptr_t function;
  unsigned blocks, block_groups, threads, cluster, shared_bytes;
  bool chained;                     // Whether it may start before the launch in front has ended.
  std::vector<std::int64_t> words;  // The kernel's Params, with offsets where its pointers go.
  std::vector<std::pair<std::size_t, std::size_t>> pointers;  // (word, buffer)
  std::vector<std::size_t> tensor_maps;                       // The words at which they start.
};

class LaunchList {
 public:
  LaunchList(std::shared_ptr<Driver> driver, std::vector<Launch> launches)
      : driver_(std::move(driver)), launches_(std::move(launches)) {}

  void run(const std::vector<std::int64_t>& buffers, std::uintptr_t stream) const {
    const Driver::Scope scope(*driver_);
    std::vector<std::int64_t> params;
    for (const Launch& launch : launches_) {
      params = launch.words;
      for (const auto& [word, buffer] : launch.pointers) params.at(word) += buffers.at(buffer);
      for (const std::size_t word : launch.tensor_maps) driver_->encode(&params.at(word));

      cuda::LaunchAttribute attributes[2];
      unsigned count = 0;
      if (launch.cluster > 1)
        attributes[count++] = {cuda::CLUSTER_DIMENSION, {launch.cluster, 1, 1}};
      if (launch.chained) attributes[count++] = {cuda::PROGRAMMATIC_STREAM_SERIALIZATION, {1}};
      driver_->launch({{launch.blocks, launch.block_groups, 1},
                       {launch.threads, 1, 1},
                       launch.shared_bytes,
                       stream,
                       attributes,
                       count},
                      launch.function, params.data());
    }
  }

 private:
  std::shared_ptr<Driver> driver_;
  std::vector<Launch> launches_;
};

}  // namespace

PYBIND11_MODULE(_C, module) {
  py::class_<Driver, std::shared_ptr<Driver>>(module, "Driver")
      .def(py::init<const std::string&, std::uintptr_t>());
  py::class_<Launch>(module, "Launch")
      .def(py::init<std::uintptr_t, unsigned, unsigned, unsigned, unsigned, unsigned, bool,
                    decltype(Launch::words), decltype(Launch::pointers),
                    decltype(Launch::tensor_maps)>());
  py::class_<LaunchList>(module, "LaunchList")
      .def(py::init<std::shared_ptr<Driver>, std::vector<Launch>>())
      .def("run", &LaunchList::run, py::call_guard<py::gil_scoped_release>());
}
