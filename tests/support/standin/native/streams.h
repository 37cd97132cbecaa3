// Streams and events. Queued work runs as late as CUDA allows: only when somebody waits for it.
#pragma once
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <unistd.h>

#include <deque>
#include <functional>
#include <map>
#include <mutex>

namespace standin {
using c10::Device, c10::DeviceIndex, c10::Stream;

constexpr auto CUDA = c10::DeviceType::CUDA;
constexpr int MOST_DEVICES = 8;
constexpr int POOLED_STREAMS = 32;  // as in torch, new streams come round again
const int device_count = std::atoi(std::getenv("STANDIN_DEVICES"));

std::recursive_mutex mutex;
thread_local DeviceIndex current_device = 0;
thread_local c10::StreamId current_stream_ids[MOST_DEVICES] = {};
std::atomic<pid_t> driver_process = 0;
std::atomic<bool> has_context[MOST_DEVICES] = {};
std::atomic<int64_t> streams_made = 0;

// CUDA fails in a child that was forked after the first call.
void call_driver(DeviceIndex device) {
  if (!driver_process) driver_process = getpid();
  TORCH_CHECK(driver_process == getpid(), "CUDA error: initialization error");
  TORCH_CHECK(device < device_count, "CUDA error: invalid device ordinal");
  has_context[device] = true;
}

DeviceIndex index_of(Device device) { return device.has_index() ? device.index() : current_device; }
Stream make_stream(DeviceIndex device, c10::StreamId id) { return Stream(Stream::UNSAFE, Device(CUDA, device), id); }
Stream current_stream(DeviceIndex device) { return make_stream(device, current_stream_ids[device]); }

struct Queue {
  std::deque<std::function<void()>> work;
  int64_t finished = 0;
  int64_t asleep_until = 0;  // the position after the last torch.cuda._sleep

  int64_t end() const { return finished + work.size(); }
};

// Never destroyed: the work holds tensors, which must not outlive torch at exit.
auto* const queues = new Queue[MOST_DEVICES][POOLED_STREAMS + 1];

Queue& queue_of(Stream stream) {
  call_driver(stream.device_index());
  return queues[stream.device_index()][stream.id()];
}

struct Event {
  Stream stream;
  int64_t position;
};

Event record_event(Stream stream) {
  std::lock_guard lock(mutex);
  return {stream, queue_of(stream).end()};
}

void enqueue(Stream stream, std::function<void()> work) {
  std::lock_guard lock(mutex);
  queue_of(stream).work.push_back(std::move(work));
}

void wait_for(Event event) {
  std::deque<std::function<void()>> done;  // freeing a tensor may take the GIL, so that comes after the lock
  std::lock_guard lock(mutex);
  Queue& queue = queue_of(event.stream);
  while (queue.finished < event.position) {
    done.push_back(std::move(queue.work.front()));
    queue.work.pop_front();
    queue.finished++;
    done.back()();
  }
}

void wait_for(Stream stream) { wait_for(record_event(stream)); }

void wait_for_device(DeviceIndex device) {
  for (int id = 0; id <= POOLED_STREAMS; id++) wait_for(make_stream(device, id));
}

void fall_asleep(Stream stream) {
  std::lock_guard lock(mutex);
  enqueue(stream, [] {});
  queue_of(stream).asleep_until = queue_of(stream).end();
}

bool is_asleep(Stream stream) {
  std::lock_guard lock(mutex);
  return queue_of(stream).finished < queue_of(stream).asleep_until;
}

struct Guard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return CUDA; }
  DeviceIndex deviceCount() const noexcept override { return device_count; }
  Device getDevice() const override { return Device(CUDA, current_device); }
  void uncheckedSetDevice(Device device) const noexcept override { current_device = index_of(device); }

  void setDevice(Device device) const override {
    TORCH_CHECK(index_of(device) < device_count, "CUDA error: invalid device ordinal");
    uncheckedSetDevice(device);
  }

  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }

  Stream getStream(Device device) const override { return current_stream(index_of(device)); }
  Stream getDefaultStream(Device device) const override { return make_stream(index_of(device), 0); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }

  Stream getNewStream(Device device, int) const override {
    call_driver(index_of(device));
    return make_stream(index_of(device), 1 + streams_made++ % POOLED_STREAMS);
  }

  Stream exchangeStream(Stream stream) const override {
    Stream before = getStream(stream.device());
    current_stream_ids[stream.device_index()] = stream.id();
    return before;
  }

  void record(void** event, const Stream& stream, DeviceIndex, c10::EventFlag) const override {
    delete static_cast<Event*>(*event);
    *event = new Event(record_event(stream));
  }

  void block(void* event, const Stream& stream) const override {
    if (event) enqueue(stream, [awaited = *static_cast<Event*>(event)] { wait_for(awaited); });
  }

  void destroyEvent(void* event, DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }
  void synchronizeStream(const Stream& stream) const override { wait_for(stream); }
  void synchronizeDevice(DeviceIndex device) const override { wait_for_device(index_of(Device(CUDA, device))); }
  double elapsedTime(void*, void*, DeviceIndex) const override { return 1; }

  void synchronizeEvent(void* event) const override {
    if (event) wait_for(*static_cast<Event*>(event));
  }

  // Nothing runs unless it is waited for, so polling would never end.
  bool queryEvent(void* event) const override {
    synchronizeEvent(event);
    return true;
  }

  bool queryStream(const Stream& stream) const override {
    wait_for(stream);
    return true;
  }
};

C10_REGISTER_GUARD_IMPL(CUDA, Guard);
}  // namespace standin
