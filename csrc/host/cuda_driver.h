// The little of the CUDA driver's binary interface that launching needs, so that building needs
// no toolkit. Handles are pointers, held here as integers.
#pragma once

#include <cstdint>

namespace cuda {

enum AttributeId : int { CLUSTER_DIMENSION = 4, PROGRAMMATIC_STREAM_SERIALIZATION = 6 };

struct LaunchAttribute {  // CUlaunchAttribute
  AttributeId id;
  alignas(8) unsigned value[16];
};

struct LaunchConfig {  // CUlaunchConfig
  unsigned grid[3], block[3], shared_bytes;
  std::uintptr_t stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

using LaunchKernel = int(const LaunchConfig*, std::uintptr_t function, void** params, void** extra);
using PushContext = int(std::uintptr_t context);
using PopContext = int(std::uintptr_t* context);
using GetErrorString = int(int status, const char** message);

}  // namespace cuda
