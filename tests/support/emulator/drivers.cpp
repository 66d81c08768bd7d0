// Stand-ins for the functions of CUDA and HIP that fusedk calls, and for Metal's dispatch.
#include <dlfcn.h>

#include <algorithm>
#include <utility>

#include "host/cuda_interface.h"
#include "launch.h"
#include "scheduler.h"

namespace {

using Kernel = void(const void* params);

const char* failure;
int hip_device;

int run(const emulator::Grid& grid, Kernel* kernel, const void* params) {
  failure = emulator::launch(grid, reinterpret_cast<void*>(kernel), [=] { kernel(params); });
  return failure != nullptr;
}

template <std::size_t... I>
void call(void* kernel, void** arguments, std::index_sequence<I...>) {
  reinterpret_cast<void (*)(...)>(kernel)(arguments[I]...);
}

void** metal_buffers;

}  // namespace

extern "C" {

int cuLaunchKernelEx(const cuda::LaunchConfig* config, Kernel* kernel, void** params, void**) {
  emulator::Grid grid = {config->grid[0], config->grid[1], config->block[0]};
  for (unsigned i = 0; i < config->attribute_count; ++i) {
    if (config->attributes[i].id == cuda::CLUSTER_DIMENSION)
      grid.cluster = config->attributes[i].value[0];
  }
  grid.shared_bytes = std::max(config->shared_bytes, 48u * 1024);
  return run(grid, kernel, params[0]);
}

int cuTensorMapEncodeTiled(emulator::TensorMap* map, int dtype, unsigned, char* address,
                           const long long* sizes, const long long* byte_strides,
                           const unsigned* box) {
  *map = {address, {}, {dtype == cuda::TFLOAT32 ? 4 : 2}, {int(box[0]), int(box[1])}};
  bool valid = size_t(address) % 16 == 0 && box[1] <= 256;
  for (int axis = 0; axis < 5; ++axis) valid &= (map->sizes[axis] = sizes[axis]) > 0;
  for (int axis = 1; axis < 5; ++axis)
    valid &= (map->byte_strides[axis] = byte_strides[axis - 1]) % 16 == 0;
  failure = "invalid tensor map";
  return !valid;
}

int cuMemsetD8Async(char* address, char byte, std::size_t count) {
  return std::fill_n(address, count, byte), 0;
}

int cuGetErrorString(int, const char** message) { return *message = failure, 0; }
int cuCtxPushCurrent_v2(void*) { return 0; }
int cuCtxPopCurrent_v2(void**) { return 0; }

std::size_t last_hip_launch[2];  // Its stream and its device.

// Here a code object is the path of a library.
int hipModuleLoadData(void** module, const char* image) {
  failure = "device kernel image is invalid";
  return !(*module = dlopen(image, RTLD_NOW));
}

int hipModuleGetFunction(void** function, void* module, const char* name) {
  failure = "named symbol not found";
  return !dlsym(module, name) || !(*function = dlsym(module, "launch"));
}

int hipModuleLaunchKernel(Kernel* kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                          unsigned block_x, unsigned block_y, unsigned block_z, unsigned,
                          std::size_t stream, void** params, void** extra) {
  last_hip_launch[0] = stream, last_hip_launch[1] = hip_device;
  failure = "invalid argument";
  if (grid_z * block_y * block_z != 1 || extra) return 1;
  return run({grid_x, grid_y, block_x}, kernel, params[0]);
}

int hipGetDevice(int* device) { return *device = hip_device, 0; }
int hipSetDevice(int device) { return hip_device = device, 0; }
int hipGetLastError() { return 0; }
const char* hipGetErrorString(int) { return failure; }

// `buffers` are by their index, and `arguments` in the kernel's order. There are 31 of each.
const char* metal_dispatch(void* kernel, void** buffers, void** arguments, unsigned blocks,
                           unsigned block_groups, unsigned threads) {
  metal_buffers = buffers;
  return emulator::launch({blocks, block_groups, threads}, kernel,
                          [=] { call(kernel, arguments, std::make_index_sequence<31>()); });
}

void* metal_buffer(int index) { return metal_buffers[index]; }
}
