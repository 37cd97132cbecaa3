// Registers the stand-in with torch as its CUDA device, and carries collectives on device tensors over gloo.
#include <ATen/detail/CUDAHooksInterface.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "kernels.h"

namespace standin {
struct Hooks : at::CUDAHooksInterface {
  explicit Hooks(at::CUDAHooksArgs) {
    c10::SetAllocator(CUDA, &device_allocator);
    at::setHostAllocator(CUDA, &pinned_allocator);
  }

  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  int getNumGPUs() const override { return device_count; }
  DeviceIndex deviceCount() const override { return device_count; }
  DeviceIndex getCurrentDevice() const override { return standin::current_device; }
  DeviceIndex current_device() const override { return standin::current_device; }
  bool hasPrimaryContext(DeviceIndex device) const override { return has_context[device]; }
  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }
  at::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  at::Allocator* getCUDADeviceAllocator() const override { return &device_allocator; }
  at::Generator getNewGenerator(DeviceIndex) const override { return at::detail::createCPUGenerator(); }

  const at::Generator& getDefaultGenerator(DeviceIndex device) const override {
    return generator_of(index_of(Device(CUDA, device)));
  }
};

// One line for each collective on an "nccl" group: the group, its size, this rank, the operator, its peer or root.
std::vector<std::string> collectives;

void run_collective(const c10::OperatorHandle& op, DispatchKeySet keys, torch::jit::Stack* stack) {
  if (!keys.has(DispatchKey::CUDA))
    return op.redispatchBoxed(keys & DispatchKeySet(DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect), stack);
  HostCall call{op, *stack};
  auto group = call.argument("process_group")->toCustomClass<c10d::ProcessGroup>();
  if (group->getBackendType() == c10d::ProcessGroup::NCCL) {
    int64_t peer = -1;
    for (auto name : {"dst", "src", "root_rank"})
      if (IValue* value = call.argument(name)) peer = value->toInt();
    std::lock_guard lock(mutex);
    collectives.push_back(c10::str(group->getGroupName(), " ", group->getSize(), " ", group->getRank(), " ",
                                   op.schema().name(), " ", peer));
  }
  call.move_arguments();
  TORCH_CHECK(!call.has_host_tensors, "Tensors must be CUDA and dense in ", op.schema().name());
  call.run(DispatchKey::CUDA);  // this kernel only picks the group's backend for devices, which is gloo underneath
}

// Every call passes BackendSelect on its way to torch's own CUDA kernel.
TORCH_LIBRARY_IMPL(c10d, BackendSelect, library) {
  for (auto name : {"send", "recv_", "broadcast_", "reduce_", "allreduce_", "allreduce_coalesced_", "allgather_",
                    "_allgather_base_", "allgather_into_tensor_coalesced_", "reduce_scatter_", "_reduce_scatter_base_",
                    "reduce_scatter_tensor_coalesced_", "gather_", "scatter_", "alltoall_", "alltoall_base_", "barrier"})
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<run_collective>());
}

TORCH_LIBRARY(standin, library) {
  library.def("resize_storage", resize_storage);
  library.def("sleep", [] { fall_asleep(current_stream(current_device)); });
  library.def("get_rng_state", [](int64_t device) { return generator_of(device).get_state(); });
  library.def("set_rng_state", [](Tensor state, int64_t device) { generator_of(device).set_state(state); });
  library.def("has_context", [](int64_t device) { return has_context[device].load(); });
  library.def("streams_made", [] { return streams_made.load(); });
  library.def("collectives", [] {
    std::lock_guard lock(mutex);
    return collectives;
  });
}
}  // namespace standin

namespace at {
using CUDAHooks = standin::Hooks;
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at
