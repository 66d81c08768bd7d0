// The CUDA driver, with the context in which the kernels were loaded.
#pragma once

#include <cstring>

#include "cuda_graph.h"
#include "cuda_interface.h"
#include "driver.h"

class CudaDriver : public Driver {
 public:
  CudaDriver(const std::string& path, std::uintptr_t context) : Driver(path), context_(context) {
    find("cuLaunchKernelEx", launch_);
    find("cuTensorMapEncodeTiled", encode_);
    find("cuMemsetD8Async", fill_);
    find("cuCtxPushCurrent_v2", push_context_);
    find("cuCtxPopCurrent_v2", pop_context_);
    find("cuGetErrorString", error_string_);
    if (has("cuGraphAddDependencies_v2")) find_graph_functions();  // From CUDA 12.3 on.
  }

  void launch(const Launch& launch, Words& params, std::uintptr_t stream) const override {
    encode_maps(launch, params);
    cuda::LaunchAttribute attributes[2];
    unsigned count = 0;
    if (launch.cluster > 1) attributes[count++] = {cuda::CLUSTER_DIMENSION, {launch.cluster, 1, 1}};
    if (launch.dependent) attributes[count++] = {cuda::PROGRAMMATIC_STREAM_SERIALIZATION, {1}};
    const cuda::LaunchConfig config = {{launch.blocks, launch.block_groups, 1},
                                       {launch.threads, 1, 1},
                                       launch.shared_bytes,
                                       stream,
                                       attributes,
                                       count};
    void* argument = params.data();
    check(launch_(&config, launch.function, &argument, nullptr));
  }

  void clear(std::uintptr_t address, std::size_t bytes, std::uintptr_t stream) const {
    const Scope scope(*this);
    check(fill_(address, 0, bytes, stream));
  }

  std::unique_ptr<Graph> graph_of(const std::vector<Launch>& launches) const override {
    if (!graphs_.create) return nullptr;
    const auto encode = [this](const Launch& launch, Words& words) { encode_maps(launch, words); };
    return std::make_unique<CudaGraph>(graphs_, launches, encode);
  }

 private:
  void find_graph_functions() {
    find("cuGraphCreate", graphs_.create);
    find("cuGraphAddKernelNode_v2", graphs_.add_kernel);
    find("cuGraphKernelNodeSetAttribute", graphs_.set_attribute);
    find("cuGraphAddDependencies_v2", graphs_.add_edges);
    find("cuGraphInstantiateWithFlags", graphs_.instantiate);
    find("cuGraphExecKernelNodeSetParams_v2", graphs_.set_kernel);
    find("cuGraphLaunch", graphs_.launch);
    find("cuGraphExecDestroy", graphs_.destroy_executable);
    find("cuGraphDestroy", graphs_.destroy);
    find("cuStreamIsCapturing", graphs_.is_capturing);
    find("cuThreadExchangeStreamCaptureMode", graphs_.exchange_capture_mode);
  }

  void encode_maps(const Launch& launch, Words& params) const {
    for (const std::size_t word : launch.tensor_maps) encode(&params.at(word));
  }

  // Turns sixteen words into the tensor map that they describe: an address, five sizes, four byte
  // strides and a box's two sizes, all innermost first, and an element's bytes. A box's row is 64
  // or 128 bytes. Elements of four bytes are rounded to TF32 as they are loaded.
  void encode(std::int64_t* words) const {
    const unsigned box[] = {unsigned(words[10]), unsigned(words[11]), 1, 1, 1};
    const unsigned steps[] = {1, 1, 1, 1, 1};
    cuda::TensorMap map;
    check(encode_(&map, words[12] == 4 ? cuda::TFLOAT32 : cuda::UINT16, 5, words[0], words + 1,
                  words + 6, box, steps, cuda::NO_INTERLEAVE,
                  box[0] * words[12] == 128 ? cuda::SWIZZLE_128 : cuda::SWIZZLE_64,
                  cuda::PROMOTE_256, cuda::FILL_ZERO));
    std::memcpy(words, &map, sizeof(map));
  }

  int enter() const override {
    check(push_context_(context_));
    return 0;  // The driver keeps the previous context itself.
  }

  void leave(int) const override {
    std::uintptr_t popped;
    pop_context_(&popped);
  }

  const char* describe(int status) const override {
    const char* message = nullptr;
    error_string_(status, &message);
    return message;
  }

  std::uintptr_t context_;
  cuda::LaunchKernel* launch_;
  cuda::EncodeTensorMap* encode_;
  int (*fill_)(std::uintptr_t address, unsigned char byte, std::size_t count,
               std::uintptr_t stream);
  cuda::PushContext* push_context_;
  cuda::PopContext* pop_context_;
  cuda::GetErrorString* error_string_;
  cuda::GraphFunctions graphs_ = {};
};
