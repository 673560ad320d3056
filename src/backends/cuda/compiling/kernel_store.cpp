#include "backends/cuda/compiling/kernel_store.h"

namespace restride::cuda {

const Compiler& KernelStore::compiler() {
  const std::scoped_lock lock(mutex_);
  if (!compiler_) compiler_ = load_compiler_();
  return *compiler_;
}

Handle KernelStore::function(Gpu& gpu, const std::string& source, const char* name) {
  std::unique_lock all(mutex_);
  Entry& entry = entries_[{gpu.ordinal(), source}];
  all.unlock();
  const std::scoped_lock one(entry.mutex);
  if (entry.function == nullptr) entry.function = load(gpu, source, name);
  return entry.function;
}

Handle KernelStore::load(Gpu& gpu, const std::string& source, const char* name) {
  const Driver& driver = gpu.driver();
  const std::string key = compiler().settings(gpu.capability()) + "\n" + source;
  Handle module = nullptr;
  const std::optional<std::string> kept = disk_.find(key);
  if (!kept || driver.load_module(&module, kept->c_str()) != kSuccess) {
    const std::string image = compiler().compile(source, gpu.capability());
    disk_.store(key, image);
    driver.check(driver.load_module(&module, image.c_str()), "load a kernel");
  }
  Handle function = nullptr;
  driver.check(driver.find_function(&function, module, name), "load a kernel");
  return function;
}

}  // namespace restride::cuda
