// Tells cheaply that none of a model's thousands of dictionaries has been written.
#pragma once

#include <pybind11/pybind11.h>

#include <atomic>
#include <cstdint>
#include <vector>

class DictWrites {
 public:
  explicit DictWrites(std::vector<pybind11::dict> dicts) : dicts_(std::move(dicts)) { watch(); }

#if PY_VERSION_HEX >= 0x030C0000
  // A number that changes when one is written. Writes to those of other instances change it too.
  std::uint64_t count() const { return writes_; }

 private:
  static inline std::atomic<std::uint64_t> writes_ = 0;

  static int note(PyDict_WatchEvent, PyObject*, PyObject*, PyObject*) {
    ++writes_;
    return 0;
  }

  void watch() {
    static int watcher = -1;
    if (watcher < 0 && (watcher = PyDict_AddWatcher(note)) < 0) throw pybind11::error_already_set();
    for (const pybind11::dict& dict : dicts_) PyDict_Watch(watcher, dict.ptr());
  }
#else
  // Python 3.11 has no watchers, but each write gives a dictionary a higher version.
  std::uint64_t count() const {
    std::uint64_t sum = 0;
    for (const pybind11::dict& dict : dicts_)
      sum += reinterpret_cast<PyDictObject*>(dict.ptr())->ma_version_tag;
    return sum;
  }

 private:
  void watch() {}
#endif

  const std::vector<pybind11::dict> dicts_;
};
