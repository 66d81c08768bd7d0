// Runs a list of kernel launches from one Python call. Links neither libtorch nor a GPU driver.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <memory>

#include "cuda_driver.h"
#include "hip_driver.h"
#include "survey.h"

namespace py = pybind11;

namespace {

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
      driver_->launch(launch, params, stream);
    }
  }

 private:
  std::shared_ptr<Driver> driver_;
  std::vector<Launch> launches_;
};

}  // namespace

void bind_cpu(py::module_& module);

PYBIND11_MODULE(_C, module) {
  bind_cpu(module);
  py::class_<Driver, std::shared_ptr<Driver>>(module, "Driver");
  py::class_<CudaDriver, Driver, std::shared_ptr<CudaDriver>>(module, "CudaDriver")
      .def(py::init<const std::string&, std::uintptr_t>());
  py::class_<HipDriver, Driver, std::shared_ptr<HipDriver>>(module, "HipDriver")
      .def(py::init<const std::string&, int>())
      .def("load", &HipDriver::load);
  py::class_<Launch>(module, "Launch")
      .def(py::init<std::uintptr_t, unsigned, unsigned, unsigned, unsigned, unsigned, bool,
                    decltype(Launch::words), decltype(Launch::pointers),
                    decltype(Launch::tensor_maps)>());
  py::class_<LaunchList>(module, "LaunchList")
      .def(py::init<std::shared_ptr<Driver>, std::vector<Launch>>())
      .def("run", &LaunchList::run, py::call_guard<py::gil_scoped_release>());
  py::class_<Survey>(module, "Survey")
      .def(py::init<py::type, std::uintptr_t>())
      .def("__call__", &Survey::operator());
}
