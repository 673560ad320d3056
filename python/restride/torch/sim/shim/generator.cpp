// Random numbers. A device draws those that the CPU would draw from the same seed.

#include <ATen/CPUGeneratorImpl.h>

#include "shim.h"

namespace restride::shim {
namespace {

constexpr int kMostDevices = 64;

class SimGenerator final : public c10::GeneratorImpl {
 public:
  SimGenerator(c10::Device device, at::Generator from)
      : GeneratorImpl(device, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)),
        engine(std::move(from)) {}

  void set_current_seed(uint64_t value) override { engine.set_current_seed(value); }
  uint64_t current_seed() const override { return engine.current_seed(); }
  uint64_t seed() override { return engine.seed(); }
  void set_offset(uint64_t offset) override { engine.set_offset(offset); }
  uint64_t get_offset() const override { return engine.get_offset(); }
  void set_state(const c10::TensorImpl& state) override {
    engine.unsafeGetGeneratorImpl()->set_state(state);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return engine.unsafeGetGeneratorImpl()->get_state();
  }

  at::Generator engine;

 private:
  GeneratorImpl* clone_impl() const override { return new SimGenerator(device(), engine.clone()); }
};

at::Generator default_for_python(int64_t device) {
  return default_generator(static_cast<c10::DeviceIndex>(device));
}

}  // namespace

at::Generator new_generator(c10::DeviceIndex device) {
  return at::make_generator<SimGenerator>(c10::Device(kSim, device),
                                          at::detail::createCPUGenerator());
}

const at::Generator& default_generator(c10::DeviceIndex device) {
  static const auto* const generators = [] {
    auto* all = new std::vector<at::Generator>;
    for (int i = 0; i < kMostDevices; ++i) all->push_back(new_generator(i));
    return all;
  }();
  return generators->at(device < 0 ? bridge().current_device() : device);
}

const at::Generator& engine_of(const at::Generator& generator) {
  TORCH_CHECK(generator.device().type() == kSim,
              "Expected a 'sim' device type for generator but found '", generator.device().type(),
              "'");
  return generator.get<SimGenerator>()->engine;
}

void register_generators(torch::Library& own) {
  own.def("default_generator(int device) -> Generator?", TORCH_FN(default_for_python));
}

}  // namespace restride::shim
