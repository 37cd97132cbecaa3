// Operators. Nearly all run the CPU's kernel on host views of the device's tensors.
#pragma once
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "memory.h"

namespace standin {
using at::Tensor, c10::DispatchKey, c10::DispatchKeySet, c10::IntArrayRef, c10::IValue, c10::Storage, std::optional;
using TensorMap = std::function<Tensor(const Tensor&)>;

at::Generator& generator_of(DeviceIndex device) {
  static auto& generators = *new std::map<DeviceIndex, at::Generator>;
  std::lock_guard lock(mutex);
  if (!generators.contains(device)) generators[device] = at::detail::createCPUGenerator();
  return generators[device];
}

// The same bytes, as a storage of another device.
Storage alias(const Storage& storage, Device device) {
  auto release = [](void* owner) { delete static_cast<Storage*>(owner); };
  DataPtr data(storage.mutable_data(), new Storage(storage), release, Device(at::kCPU));
  if (device.is_cpu()) return Storage({}, storage.nbytes(), std::move(data), c10::GetDefaultCPUAllocator(), true);
  data = as_device_memory(std::move(data), storage.nbytes(), device.index());
  return Storage({}, storage.nbytes(), std::move(data), &device_allocator, true);
}

void copy_geometry(const Tensor& to, const Tensor& from) {
  to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(), from.storage_offset());
}

Tensor alias(const Tensor& tensor, Device device) {
  DispatchKeySet keys(device.is_cpu() ? DispatchKey::CPU : DispatchKey::CUDA);
  Tensor result = at::detail::make_tensor<c10::TensorImpl>(alias(tensor.storage(), device), keys, tensor.dtype());
  copy_geometry(result, tensor);
  return result;
}

Tensor host_view(const Tensor& tensor) {
  c10::InferenceMode writable_anywhere(false);
  return alias(tensor, at::kCPU);
}

IValue map_tensors(const IValue& value, const TensorMap& change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t n = 0; n < list.size(); n++) list.set(n, map_tensors(list.get(n), change));
  return list;
}

// One call of an operator, whose arguments go to the host and whose results come back.
struct HostCall {
  const c10::OperatorHandle& op;
  torch::jit::Stack& stack;
  size_t first = stack.size() - op.schema().arguments().size();
  DeviceIndex device = -1;
  bool has_host_tensors = false;
  std::vector<std::pair<Tensor, Tensor>> views;  // each device tensor, and its host view

  IValue* argument(const std::string& name) {
    auto index = op.schema().argumentIndexWithName(name);
    return index ? &stack[first + *index] : nullptr;
  }

  Tensor to_host(const Tensor& tensor) {
    if (!tensor.is_cuda()) {
      has_host_tensors |= tensor.dim() > 0;
      return tensor;
    }
    TORCH_CHECK(device < 0 || device == tensor.get_device(), "Expected all tensors to be on the same device, ",
                "but found two devices in ", op.schema().name());
    device = tensor.get_device();
    for (auto& [original, view] : views)
      if (original.is_same(tensor)) return view;
    return views.emplace_back(tensor, host_view(tensor)).second;
  }

  Tensor to_device(const Tensor& tensor) {
    for (auto& [original, view] : views)
      if (view.is_same(tensor)) return original;
    return alias(tensor, Device(CUDA, device));
  }

  void move_arguments() {
    for (size_t n = first; n < stack.size(); n++) {
      if (stack[n].isDevice() && stack[n].toDevice().is_cuda()) {
        device = index_of(stack[n].toDevice());
        stack[n] = Device(at::kCPU);
      }
      stack[n] = map_tensors(stack[n], [this](const Tensor& tensor) { return to_host(tensor); });
    }
    if (device < 0) device = current_device;
  }

  void run(DispatchKey key) {
    wait_for(current_stream(device));
    {
      at::AutoDispatchBelowADInplaceOrView untracked;
      op.redispatchBoxed(DispatchKeySet(key), &stack);
    }
    for (auto& [original, view] : views) {  // the kernel may have resized an output
      if (original.sizes() == view.sizes() && original.strides() == view.strides()) continue;
      if (original.storage().data() != view.storage().data())
        original.unsafeGetTensorImpl()->set_storage_keep_dtype(alias(view.storage(), original.device()));
      copy_geometry(original, view);
    }
    for (size_t n = first; n < stack.size(); n++)
      stack[n] = map_tensors(stack[n], [this](const Tensor& tensor) { return to_device(tensor); });
  }
};

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  HostCall call{op, *stack};
  call.move_arguments();
  const std::string& name = op.schema().name();
  bool may_mix = name.find("index") != name.npos || name.find("_foreach") != name.npos;
  TORCH_CHECK(may_mix || !call.has_host_tensors, "Expected all tensors to be on the same device, ",
              "but found cuda and cpu in ", name);
  if (IValue* generator = call.argument("generator"); generator && generator->isNone())
    *generator = generator_of(call.device);
  call.run(DispatchKey::CPU);
}

void launch(Stream stream, bool queued, std::function<void()> kernel) {
  enqueue(stream, [kernel] {
    at::AutoDispatchBelowADInplaceOrView untracked;
    kernel();
  });
  if (!queued) wait_for(stream);
}

Tensor& copy(Tensor& to, const Tensor& from, bool non_blocking) {
  Stream stream = current_stream((to.is_cuda() ? to : from).get_device());
  const Tensor& other = to.is_cuda() ? from : to;
  bool queued = other.is_cuda() && is_asleep(stream);
  // A download that needs a cast or a stride passes through pageable memory, and so blocks.
  bool direct = to.is_cuda() || (to.dtype() == from.dtype() && to.is_contiguous());
  if (non_blocking && direct && other.is_cpu() && other.numel() && is_pinned(other.const_data_ptr())) {
    pinned_allocator.record_event(other.data_ptr(), other.storage().data_ptr().get_context(), stream);
    queued = true;
  }
  launch(stream, queued, [to = host_view(to), from = host_view(from)] { to.copy_(from); });
  return to;
}

// Fills and copies stay queued behind a sleep. Every other kernel wakes its stream.
Tensor& fill(Tensor& tensor, const at::Scalar& value) {
  Stream stream = current_stream(tensor.get_device());
  launch(stream, is_asleep(stream), [view = host_view(tensor), value] { view.fill_(value); });
  return tensor;
}

Tensor empty(IntArrayRef sizes, optional<at::ScalarType> dtype, optional<at::Layout>, optional<Device> device,
             optional<bool> pinned, optional<at::MemoryFormat> format) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  c10::DeviceGuard guard(device.value_or(CUDA));
  DispatchKeySet keys(DispatchKey::CUDA);
  return at::detail::empty_generic(sizes, &device_allocator, keys, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, optional<at::ScalarType> dtype, optional<at::Layout>,
                     optional<Device> device, optional<bool>) {
  c10::DeviceGuard guard(device.value_or(CUDA));
  DispatchKeySet keys(DispatchKey::CUDA);
  return at::detail::empty_strided_generic(sizes, strides, &device_allocator, keys, c10::dtype_or_default(dtype));
}

Tensor& set_view(Tensor& tensor, Storage storage, int64_t offset, IntArrayRef sizes, IntArrayRef strides) {
  c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  impl->set_storage_offset(offset);
  strides.empty() ? impl->set_sizes_contiguous(sizes) : impl->set_sizes_and_strides(sizes, strides);
  return tensor;
}

Tensor& set_storage(Tensor& tensor, Storage storage) {
  return set_view(tensor, storage, 0, {int64_t(storage.nbytes() / tensor.itemsize())}, {});
}

Tensor& set_tensor(Tensor& tensor, const Tensor& source) {
  return set_view(tensor, source.storage(), source.storage_offset(), source.sizes(), source.strides());
}

void resize_storage(const Tensor& tensor, int64_t bytes) {
  c10::DeviceGuard guard(tensor.device());
  wait_for_device(tensor.get_device());  // queued work points into the old memory
  const Storage& storage = tensor.storage();
  DataPtr data = device_allocator.allocate(bytes);
  if (size_t kept = std::min<size_t>(bytes, storage.nbytes())) std::memcpy(data.get(), storage.data(), kept);
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(bytes);
}

TORCH_LIBRARY_IMPL(_, CUDA, library) { library.fallback(torch::CppFunction::makeFromBoxedFunction<run_on_host>()); }

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("copy_", copy);
  library.impl("fill_.Scalar", fill);
  library.impl("set_.source_Storage_storage_offset", set_view);
  library.impl("set_.source_Storage", set_storage);
  library.impl("set_.source_Tensor", set_tensor);
  library.impl("record_stream", [](Tensor&, Stream) {});
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("unfold", at::native::unfold);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  // Their generic kernels would ask for cuDNN, or take a path that rounds unlike the CPU's.
  for (auto name : {"convolution", "convolution_backward", "native_layer_norm"})
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<run_on_host>());
}
}  // namespace standin
