// Devices, streams and events.

#include <ATen/detail/PrivateUse1HooksInterface.h>

#include <array>
#include <atomic>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "shim.h"

namespace restride::shim {
namespace {

c10::Device sim_device(int index) { return {kSim, static_cast<c10::DeviceIndex>(index)}; }

c10::Stream stream_of(StreamId stream) {
  return c10::Stream(c10::Stream::UNSAFE, sim_device(stream.device), stream.id);
}

/// By device. An event may outlive its simulation.
std::array<std::atomic<int64_t>, 256> live_events;

std::atomic<int64_t>& events_on(c10::DeviceIndex device) {
  return live_events[static_cast<uint8_t>(device)];
}

class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return kSim; }
  c10::DeviceIndex deviceCount() const noexcept override { return bridge().device_count(); }
  c10::Device getDevice() const override { return sim_device(bridge().current_device()); }
  void setDevice(c10::Device device) const override { bridge().set_device(device.index()); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (bridge().is_started() && device.index() < deviceCount()) setDevice(device);
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    try {
      const c10::Device previous = getDevice();
      if (previous != device) setDevice(device);
      return previous;
    } catch (const c10::Error&) {
      // A Future's destructor switches to the devices of its events, and an error would abort.
      if (events_on(device.index()) == 0) throw;
      return device;
    }
  }
  void synchronizeDevice(c10::DeviceIndex device) const override {
    bridge().synchronize_device(device);
  }
  c10::DeviceCapability getDeviceCapability(c10::Device /*device*/) const override {
    c10::DeviceCapability capability;
    capability.capability_data.capability_bits = 0;
    for (size_t bit = 0; bit < c10::NUMBER_OF_DEVICE_CAPABILITIES; ++bit) {
      const auto type = static_cast<at::ScalarType>(bit);
      // The fallback computes with every complex type.
      const bool is_known = dtype_code(type) != kOpaque || c10::isComplexType(type);
      if (is_known && (c10::toRealValueType(type) != at::kDouble || bridge().has_fp64())) {
        capability.capability_data.capability_bits |= uint64_t{1} << bit;
      }
    }
    return capability;
  }

  c10::Stream getStream(c10::Device device) const override {
    return stream_of(bridge().current_stream(device.index()));
  }
  c10::Stream getDefaultStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, getStream(device).device());
  }
  c10::Stream getNewStream(c10::Device device, int priority) const override {
    return stream_of(bridge().new_stream(device.index(), priority));
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool is_urgent) const override {
    return getNewStream(device, is_urgent ? -1 : 0);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    const c10::Stream previous = getStream(stream.device());
    if (previous != stream) bridge().set_current_stream(id_of(stream));
    return previous;
  }
  void* getStreamNativeHandle(c10::Stream stream) const override {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    return reinterpret_cast<void*>(bridge().native_handle(id_of(stream)));
  }
  bool queryStream(const c10::Stream& stream) const override {
    return bridge().query_stream(id_of(stream));
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    bridge().synchronize_stream(id_of(stream));
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    bridge().record_stream(data.get(), id_of(stream));
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex /*device*/,
              c10::EventFlag flag) const override {
    if (*event == nullptr) {
      *event = bridge().new_event(flag == c10::EventFlag::BACKEND_DEFAULT);
      ++events_on(stream.device_index());
    }
    bridge().record(*event, id_of(stream));
  }
  void block(void* event, const c10::Stream& stream) const override {
    bridge().wait(event, id_of(stream));
  }
  bool queryEvent(void* event) const override { return bridge().query_event(event); }
  void synchronizeEvent(void* event) const override { bridge().synchronize_event(event); }
  double elapsedTime(void* start, void* end, c10::DeviceIndex /*device*/) const override {
    return bridge().elapsed_milliseconds(start, end);
  }
  void destroyEvent(void* event, c10::DeviceIndex device) const noexcept override {
    --events_on(device);
    bridge().delete_event(event);
  }
};

class Hooks final : public at::PrivateUse1HooksInterface {
 public:
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return deviceCount() > 0; }
  bool hasPrimaryContext(c10::DeviceIndex /*device*/) const override {
    return bridge().is_started();
  }
  c10::DeviceIndex deviceCount() const override { return guard_.deviceCount(); }
  c10::DeviceIndex getCurrentDevice() const override { return guard_.getDevice().index(); }
  void setCurrentDevice(c10::DeviceIndex device) const override { bridge().set_device(device); }
  c10::DeviceIndex exchangeDevice(c10::DeviceIndex device) const override {
    return guard_.exchangeDevice(sim_device(device)).index();
  }
  c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex device) const override {
    return exchangeDevice(device);
  }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex device) const override {
    return default_generator(device);
  }
  at::Generator getNewGenerator(c10::DeviceIndex device) const override {
    return new_generator(device);
  }

  at::Device getDeviceFromPtr(void* data) const override {
    return sim_device(bridge().device_of(data));
  }
  bool isPinnedPtr(const void* data) const override { return bridge().is_pinned(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size_bytes) const override {
    resize_storage(storage, size_bytes);
  }

 private:
  Guard guard_;
};

/// Without one, DistributedDataParallel warns that it cannot time its steps.
class NoTimer final : public c10d::Timer {
 public:
  std::optional<int64_t> measureDifference(Event /*start*/, Event /*end*/) override { return 0; }
};

}  // namespace

c10::Device existing(c10::Device device) {
  return stream_of(bridge().current_stream(device.index())).device();
}

void register_device() {
  c10::impl::registerDeviceGuard(kSim, new Guard);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  c10d::TimerRegistry()->Register(kSim, [](c10::Device) { return std::make_unique<NoTimer>(); });
}

}  // namespace restride::shim
