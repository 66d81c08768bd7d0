// A launch list as a CUDA graph. Nothing is captured: the graph is built from the list, and before
// each launch the kernels whose tensors have moved are given their new addresses.
#pragma once

#include <algorithm>
#include <functional>

#include "cuda_interface.h"
#include "driver.h"

class CudaGraph : public Graph {
 public:
  using Encode = std::function<void(const Launch&, Words&)>;

  CudaGraph(const cuda::GraphFunctions& functions, const std::vector<Launch>& launches,
            Encode encode)
      : cu_(functions), launches_(launches), encode_(std::move(encode)) {}

  ~CudaGraph() override {
    const BesideCaptures beside(cu_);
    if (executable_) cu_.destroy_executable(executable_);
    if (graph_) cu_.destroy(graph_);
  }

  bool launch(const Words& buffers, std::uintptr_t stream) override {
    int capturing;
    if (refused_ || cu_.is_capturing(stream, &capturing) || capturing) return false;
    refused_ = true;  // Also if an exception leaves the graph half changed.
    int status = executable_ ? update(buffers) : build(buffers);
    if (!status) status = cu_.launch(executable_, stream);
    buffers_ = buffers;
    refused_ = status != 0;
    return !refused_;
  }

 private:
  // While it lives, this thread's calls do not spoil a capture that is under way.
  class BesideCaptures {
   public:
    explicit BesideCaptures(const cuda::GraphFunctions& functions) : cu_(functions) {
      cu_.exchange_capture_mode(&mode_);
    }
    ~BesideCaptures() { cu_.exchange_capture_mode(&mode_); }

   private:
    const cuda::GraphFunctions& cu_;
    int mode_ = cuda::CAPTURE_RELAXED;
  };

  // These give the driver's status.
  int build(const Words& buffers) {
    const BesideCaptures beside(cu_);
    if (const int status = cu_.create(&graph_, 0)) return status;
    for (const Launch& launch : launches_)
      if (const int status = add(launch, buffers)) return status;
    return cu_.instantiate(&executable_, graph_, 0);
  }

  int add(const Launch& launch, const Words& buffers) {
    const cuda::KernelNode kernel = described(launch, buffers);
    std::uintptr_t node;
    if (const int status = cu_.add_kernel(&node, graph_, nullptr, 0, &kernel)) return status;
    nodes_.push_back(node);
    if (launch.cluster > 1) {
      const cuda::LaunchAttribute cluster = {cuda::CLUSTER_DIMENSION, {launch.cluster, 1, 1}};
      if (const int status = cu_.set_attribute(node, cluster.id, cluster.value)) return status;
    }
    const cuda::Edge edge = launch.dependent ? cuda::PROGRAMMATIC_EDGE : cuda::Edge{};
    return nodes_.size() > 1 ? cu_.add_edges(graph_, &nodes_.end()[-2], &node, &edge, 1) : 0;
  }

  int update(const Words& buffers) {
    if (buffers == buffers_) return 0;
    const BesideCaptures beside(cu_);
    const auto moved = [&](auto pointer) {
      return buffers.at(pointer.second) != buffers_.at(pointer.second);
    };
    for (std::size_t index = 0; index < launches_.size(); ++index) {
      const Launch& launch = launches_[index];
      if (std::none_of(launch.pointers.begin(), launch.pointers.end(), moved)) continue;
      const cuda::KernelNode kernel = described(launch, buffers);
      if (const int status = cu_.set_kernel(executable_, nodes_[index], &kernel)) return status;
    }
    return 0;
  }

  // Valid until the next call. The driver copies the parameters.
  cuda::KernelNode described(const Launch& launch, const Words& buffers) {
    launch.fill(params_, buffers);
    encode_(launch, params_);
    argument_ = params_.data();
    return {launch.function,
            {launch.blocks, launch.block_groups, 1},
            {launch.threads, 1, 1},
            launch.shared_bytes,
            &argument_};
  }

  const cuda::GraphFunctions& cu_;
  const std::vector<Launch>& launches_;
  const Encode encode_;
  std::uintptr_t graph_ = 0, executable_ = 0;
  std::vector<std::uintptr_t> nodes_;
  Words buffers_, params_;
  void* argument_;
  bool refused_ = false;
};
