// Reads the layout key, which is all that a plan depends on, and the addresses off a list of
// tensors, in a tenth of the time that Python takes.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>
#include <stdexcept>
#include <utility>
#include <vector>

#include "dlpack_interface.h"

class LayoutKey {
 public:
  LayoutKey(pybind11::type tensor_type, std::uintptr_t alignment)
      : type_(std::move(tensor_type)),
        exchange_(type_.attr("__dlpack_c_exchange_api__").cast<pybind11::capsule>()),
        alignment_(alignment) {
    if (exchange_->major_version != dlpack::MAJOR_VERSION || !exchange_->describe)
      throw std::runtime_error("fusedk does not know this torch's version of DLPack");
  }

  // A key for the tensors' devices, dtypes, sizes, strides and misalignments; and their addresses.
  std::pair<pybind11::bytes, std::vector<std::uintptr_t>> operator()(
      const pybind11::list& tensors) const {
    std::vector<std::int64_t> key;
    std::vector<std::uintptr_t> addresses;
    key.reserve(8 * tensors.size());
    addresses.reserve(tensors.size());
    for (const pybind11::handle tensor : tensors) {
      const dlpack::Tensor x = described(tensor);
      const std::uintptr_t address = addresses.emplace_back(x.data + x.byte_offset);
      key.push_back(packed(x.device_type, x.device_index));
      key.push_back(packed(x.dtype, x.rank * alignment_ + address % alignment_));
      key.insert(key.end(), x.sizes, x.sizes + x.rank);
      key.insert(key.end(), x.strides, x.strides + x.rank);
    }
    const char* bytes = reinterpret_cast<const char*>(key.data());
    return {pybind11::bytes(bytes, key.size() * sizeof(key[0])), std::move(addresses)};
  }

 private:
  static std::int64_t packed(std::uint32_t high, std::uint32_t low) {
    return std::uint64_t(high) << 32 | low;
  }

  dlpack::Tensor described(pybind11::handle tensor) const {
    if (!PyObject_TypeCheck(tensor.ptr(), reinterpret_cast<PyTypeObject*>(type_.ptr())))
      throw pybind11::type_error("only tensors can be surveyed");
    dlpack::Tensor x;
    if (exchange_->describe(tensor.ptr(), &x)) throw pybind11::error_already_set();
    return x;
  }

  pybind11::type type_;
  const dlpack::Exchange* exchange_;
  std::uintptr_t alignment_;
};
