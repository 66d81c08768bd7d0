// The little of DLPack's binary interface that reading a tensor's layout needs. Unlike torch's own,
// it stays the same from one release of torch to the next.
#pragma once

#include <cstdint>

namespace dlpack {

constexpr std::uint32_t MAJOR_VERSION = 1;

struct Tensor {  // DLTensor
  std::uintptr_t data;
  std::int32_t device_type, device_index;
  std::int32_t rank;
  std::uint32_t dtype;
  const std::int64_t* sizes;
  const std::int64_t* strides;
  std::uint64_t byte_offset;
};

struct Exchange {  // DLPackExchangeAPI
  std::uint32_t major_version, minor_version;
  void* unused[4];
  int (*describe)(void* object, Tensor* tensor);  // A failure sets Python's exception.
};

}  // namespace dlpack
