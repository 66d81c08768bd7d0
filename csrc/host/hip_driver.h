// HIP's runtime library, for one device. The signatures are those of hip_runtime_api.h, with
// handles held as integers.
#pragma once

#include <deque>
#include <mutex>

#include "driver.h"

class HipDriver : public Driver {
 public:
  HipDriver(const std::string& path, int device) : Driver(path), device_(device) {
    find("hipGetDevice", get_device_);
    find("hipSetDevice", set_device_);
    find("hipModuleLoadData", load_module_);
    find("hipModuleGetFunction", get_function_);
    find("hipModuleLaunchKernel", launch_);
    find("hipGetErrorString", error_string_);
    find("hipGetLastError", take_error_);
    const Scope probe(*this);
  }

  // The handle of a kernel in a code object, which stays loaded.
  std::uintptr_t load(const std::string& code, const std::string& entry) {
    const std::lock_guard<std::mutex> lock(loading_);
    const Scope scope(*this);
    std::uintptr_t module, function;
    check(load_module_(&module, images_.emplace_back(code).data()));
    check(get_function_(&function, module, entry.c_str()));
    return function;
  }

  void launch(const Launch& launch, Words& params, std::uintptr_t stream) const override {
    void* argument = params.data();
    check(launch_(launch.function, launch.blocks, launch.block_groups, 1, launch.threads, 1, 1,
                  launch.shared_bytes, stream, &argument, nullptr));
  }

 private:
  int enter() const override {
    int previous;
    check(get_device_(&previous));
    if (previous != device_) check(set_device_(device_));
    return previous;
  }

  void leave(int previous) const override {
    if (previous != device_) set_device_(previous);
  }

  const char* describe(int status) const override {
    take_error_();  // Or torch would find it after its next launch, and report it as its own.
    return error_string_(status);
  }

  int device_;
  std::mutex loading_;
  std::deque<std::string> images_;  // HIP may read an image as late as the first launch.
  int (*get_device_)(int* device);
  int (*set_device_)(int device);
  int (*load_module_)(std::uintptr_t* module, const void* image);
  int (*get_function_)(std::uintptr_t* function, std::uintptr_t module, const char* name);
  int (*launch_)(std::uintptr_t function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                 unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                 std::uintptr_t stream, void** params, void** extra);
  const char* (*error_string_)(int status);
  int (*take_error_)();
};
