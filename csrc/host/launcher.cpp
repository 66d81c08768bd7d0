// Runs a list of kernel launches from one Python call. Links neither libtorch nor a GPU driver.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <atomic>
#include <memory>
#include <mutex>

#include "cuda_driver.h"
#include "dict_writes.h"
#include "hip_driver.h"
#include "layout_key.h"

namespace py = pybind11;

namespace {

// Building a graph takes as long as some ten runs of its list, and launching it as a few kernels.
constexpr std::size_t FEWEST_IN_GRAPH = 16, RUNS_BEFORE_GRAPH = 8;

class LaunchList {
 public:
  LaunchList(std::shared_ptr<Driver> driver, std::vector<Launch> launches)
      : driver_(std::move(driver)), launches_(std::move(launches)) {}

  void run(const Words& buffers, std::uintptr_t stream) {
    const Driver::Scope scope(*driver_);
    if (launches_.size() >= FEWEST_IN_GRAPH && run_as_graph(buffers, stream)) return;
    Words params;
    for (const Launch& launch : launches_) {
      launch.fill(params, buffers);
      driver_->launch(launch, params, stream);
    }
  }

  std::size_t graph_runs() const { return graph_runs_; }

 private:
  // A graph's launches wait for one another, so it serves only the stream that it was made on.
  bool run_as_graph(const Words& buffers, std::uintptr_t stream) {
    const std::lock_guard<std::mutex> lock(graph_mutex_);
    if (runs_++ == RUNS_BEFORE_GRAPH) {
      graph_ = driver_->graph_of(launches_);
      graph_stream_ = stream;
    }
    if (!graph_ || stream != graph_stream_ || !graph_->launch(buffers, stream)) return false;
    ++graph_runs_;
    return true;
  }

  const std::shared_ptr<Driver> driver_;
  const std::vector<Launch> launches_;
  std::mutex graph_mutex_;
  std::size_t runs_ = 0;
  std::atomic<std::size_t> graph_runs_ = 0;
  std::unique_ptr<Graph> graph_;
  std::uintptr_t graph_stream_ = 0;
};

}  // namespace

void bind_cpu(py::module_& module);

PYBIND11_MODULE(_C, module) {
  bind_cpu(module);
  py::class_<Driver, std::shared_ptr<Driver>>(module, "Driver");
  py::class_<CudaDriver, Driver, std::shared_ptr<CudaDriver>>(module, "CudaDriver")
      .def(py::init<const std::string&, std::uintptr_t>())
      .def("clear", &CudaDriver::clear);
  py::class_<HipDriver, Driver, std::shared_ptr<HipDriver>>(module, "HipDriver")
      .def(py::init<const std::string&, int>())
      .def("load", &HipDriver::load);
  py::class_<Launch>(module, "Launch")
      .def(py::init<std::uintptr_t, unsigned, unsigned, unsigned, unsigned, unsigned, bool,
                    decltype(Launch::words), decltype(Launch::pointers),
                    decltype(Launch::tensor_maps)>());
  py::class_<LaunchList>(module, "LaunchList")
      .def(py::init<std::shared_ptr<Driver>, std::vector<Launch>>())
      .def("run", &LaunchList::run, py::call_guard<py::gil_scoped_release>())
      .def("graph_runs", &LaunchList::graph_runs);
  py::class_<DictWrites>(module, "DictWrites")
      .def(py::init<std::vector<py::dict>>())
      .def("count", &DictWrites::count);
  py::class_<LayoutKey>(module, "LayoutKey")
      .def(py::init<py::type, std::uintptr_t>())
      .def("__call__", &LayoutKey::operator());
}
