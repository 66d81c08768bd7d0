// The little of the CUDA driver's binary interface that launching needs, so that building needs
// no toolkit. Handles are pointers, held here as integers.
#pragma once

#include <cstddef>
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

struct alignas(64) TensorMap {  // CUtensorMap
  std::uint64_t opaque[16];
};

enum : int {
  UINT16 = 1,
  TFLOAT32 = 11,
  NO_INTERLEAVE = 0,
  SWIZZLE_64 = 2,
  SWIZZLE_128 = 3,
  PROMOTE_256 = 3,
  FILL_ZERO = 0
};

using EncodeTensorMap = int(TensorMap*, int dtype, unsigned rank, std::uintptr_t address,
                            const std::int64_t* sizes, const std::int64_t* byte_strides,
                            const unsigned* box, const unsigned* steps, int interleave, int swizzle,
                            int l2_promotion, int fill);
using LaunchKernel = int(const LaunchConfig*, std::uintptr_t function, void** params, void** extra);
using PushContext = int(std::uintptr_t context);
using PopContext = int(std::uintptr_t* context);
using GetErrorString = int(int status, const char** message);

struct KernelNode {  // CUDA_KERNEL_NODE_PARAMS_v2
  std::uintptr_t function;
  unsigned grid[3], block[3], shared_bytes;
  void** params;
  void* unused[3] = {};
};

struct Edge {  // CUgraphEdgeData
  unsigned char from_port, to_port, type, reserved[5];
};

constexpr Edge PROGRAMMATIC_EDGE = {1, 0, 1, {}};
constexpr int CAPTURE_RELAXED = 2;

struct GraphFunctions {
  using Handle = std::uintptr_t;
  int (*create)(Handle* graph, unsigned flags);
  int (*add_kernel)(Handle* node, Handle graph, const Handle* after, std::size_t count,
                    const KernelNode*);
  int (*set_attribute)(Handle node, AttributeId, const unsigned* value);
  int (*add_edges)(Handle graph, const Handle* from, const Handle* to, const Edge*,
                   std::size_t count);
  int (*instantiate)(Handle* executable, Handle graph, unsigned long long flags);
  int (*set_kernel)(Handle executable, Handle node, const KernelNode*);
  int (*launch)(Handle executable, Handle stream);
  int (*destroy_executable)(Handle executable);
  int (*destroy)(Handle graph);
  int (*is_capturing)(Handle stream, int* status);
  int (*exchange_capture_mode)(int* mode);
};

}  // namespace cuda
