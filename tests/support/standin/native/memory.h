// Device memory, which is counted host memory, and pinned memory, which torch's own caching logic manages.
#pragma once
#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include "streams.h"

namespace standin {
using c10::DataPtr;

constexpr size_t DEVICE_BYTES = size_t(80) << 30;
constexpr int GARBAGE = 0xFF;  // NaN as a float, so that reading fresh memory shows

std::mutex usage_mutex;
c10::CachingAllocator::Stat usage[MOST_DEVICES];

struct Allocation {
  DataPtr host;
  size_t bytes;
  DeviceIndex device;

  ~Allocation() {
    std::lock_guard lock(usage_mutex);
    usage[device].decrease(bytes);
  }
};

DataPtr as_device_memory(DataPtr host, size_t bytes, DeviceIndex device) {
  call_driver(device);
  std::lock_guard lock(usage_mutex);
  usage[device].increase(bytes);
  void* data = host.get();
  auto free = [](void* allocation) { delete static_cast<Allocation*>(allocation); };
  return {data, new Allocation{std::move(host), bytes, device}, free, Device(CUDA, device)};
}

struct DeviceAllocator : c10::DeviceAllocator {
  DataPtr allocate(size_t bytes) override {
    DataPtr host = c10::GetDefaultCPUAllocator()->allocate(bytes);
    if (bytes) std::memset(host.get(), GARBAGE, bytes);
    return as_device_memory(std::move(host), bytes, current_device);
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex device) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0] = stats.reserved_bytes[0] = usage[device];
    return stats;
  }

  std::pair<size_t, size_t> getMemoryInfo(DeviceIndex device) override {
    return {DEVICE_BYTES - usage[device].current, DEVICE_BYTES};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
  void resetPeakStats(DeviceIndex device) override { usage[device].reset_peak(); }
  void resetAccumulatedStats(DeviceIndex device) override { usage[device].reset_accumulated(); }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const DataPtr&, Stream) override {}
};

auto& device_allocator = *new DeviceAllocator;
auto& pinned_ranges = *new std::map<const char*, size_t, std::greater<>>;

bool is_pinned(const void* data) {
  std::lock_guard lock(usage_mutex);
  auto range = pinned_ranges.lower_bound(static_cast<const char*>(data));
  return range != pinned_ranges.end() && data < range->first + range->second;
}

struct PinnedBlocks : at::CachingHostAllocatorImpl<Stream, Event> {
  void allocate_host_memory(size_t bytes, void** data) override {
    call_driver(current_device);
    *data = std::memset(c10::alloc_cpu(bytes), GARBAGE, bytes);
    std::lock_guard lock(usage_mutex);
    pinned_ranges[static_cast<char*>(*data)] = bytes;
  }

  void free_block(at::HostBlock<Stream>* block) override {
    std::lock_guard lock(usage_mutex);
    pinned_ranges.erase(static_cast<char*>(block->ptr_));
    c10::free_cpu(block->ptr_);
  }

  // Called when a block that a stream has used is freed, which is why a forked child must not free one.
  void record_stream(std::optional<std::vector<Event>>& events, Stream stream) override {
    events->push_back(standin::record_event(stream));
  }

  // Queued work keeps its tensors alive, so a block that was freed is no longer in use.
  bool query_event(Event&) override { return true; }
};

void free_pinned(void* block);
auto& pinned_allocator = *new at::CachingHostAllocatorInterface<PinnedBlocks, free_pinned>;
void free_pinned(void* block) { pinned_allocator.free(block); }
}  // namespace standin
