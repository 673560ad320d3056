#include "backends/cuda/compiling/compiler.h"

#include <algorithm>
#include <array>
#include <filesystem>
#include <vector>

#include "backends/cuda/compiling/nvrtc_abi.h"
#include "core/hash.h"
#include "core/system/settings.h"
#include "core/system/shared_library.h"
#include "runtime/device/library_folders.h"

namespace restride::cuda {
namespace {

namespace fs = std::filesystem;

class Nvrtc final : public Compiler {
 public:
  explicit Nvrtc(const std::string& path) {
    const SharedLibrary library(path);
#define RESTRIDE_FIND(name, symbol, ...) library.find(api_.name, #symbol);
    RESTRIDE_NVRTC_FUNCTIONS(RESTRIDE_FIND)
#undef RESTRIDE_FIND
    api_.version(&major_, &minor_);
    if (1000 * major_ + 10 * minor_ < kOldestNvrtc) {
      fail<DeviceError>("{} is NVRTC {}.{}, and restride needs 12.3 or later", quote(path), major_,
                        minor_);
    }
    int count = 0;
    api_.count_capabilities(&count);
    capabilities_.resize(count);
    api_.list_capabilities(capabilities_.data());

    // NVRTC opens this by name alone, which fails outside the loader's path unless it is loaded.
    const fs::path builtins =
        fs::path(path).replace_filename(fmt::format("libnvrtc-builtins.so.{}.{}", major_, minor_));
    dlopen(builtins.c_str(), RTLD_NOW | RTLD_LOCAL);
    for (const SourceFile& file : kernel_files()) files_hash_ = hash_of(file.text, files_hash_);
  }

  std::string name() const override { return fmt::format("NVRTC {}.{}", major_, minor_); }

  std::string settings(int capability) const override {
    std::string text = fmt::format("{} {:016x}", name(), files_hash_);
    for (const std::string& option : options(capability)) text += " " + option;
    return text;
  }

  std::string compile(const std::string& source, int capability) const override {
    std::vector<const char*> names = {"array",   "bit",         "cmath",
                                      "cstdint", "string_view", "type_traits"};
    std::vector<const char*> texts(names.size(), "#include \"standard_library.cuh\"\n");
    for (const SourceFile& file : kernel_files()) {
      names.push_back(file.name);
      texts.push_back(file.text);
    }
    Handle program = nullptr;
    Status status = api_.create(&program, source.c_str(), "restride.cu",
                                static_cast<int>(names.size()), texts.data(), names.data());
    if (status != kSuccess) fail<DeviceError>("{} cannot start (error {})", name(), status);
    const std::unique_ptr<Handle, Status (*)(Handle*)> owner(&program, api_.destroy);

    const std::vector<std::string> flags = options(capability);
    std::vector<const char*> pointers;
    pointers.reserve(flags.size());
    for (const std::string& flag : flags) pointers.push_back(flag.c_str());
    status = api_.compile(program, static_cast<int>(pointers.size()), pointers.data());
    if (status != kSuccess) {
      fail<DeviceError>("{} cannot compile a kernel (error {}):\n{}", name(), status,
                        output(program, api_.log_size, api_.log).substr(0, 4000).c_str());
    }
    return knows(capability) ? output(program, api_.cubin_size, api_.cubin)
                             : output(program, api_.ptx_size, api_.ptx);
  }

 private:
  static std::string output(Handle program, Status (*size)(Handle, size_t*),
                            Status (*get)(Handle, char*)) {
    size_t bytes = 0;
    size(program, &bytes);
    std::string text(bytes, '\0');
    get(program, text.data());
    return text;
  }

  bool knows(int capability) const { return std::ranges::count(capabilities_, capability) > 0; }

  /// For a device that is newer than NVRTC, the driver finishes the compilation. A fused
  /// multiply-add would round differently from the CPU.
  std::vector<std::string> options(int capability) const {
    return {knows(capability) ? fmt::format("-arch=sm_{}", capability) : "-arch=compute_80",
            "-std=c++20", "-default-device", "-fmad=false", "-w"};
  }

  NvrtcFunctions api_;
  int major_ = 0;
  int minor_ = 0;
  std::vector<int> capabilities_;
  uint64_t files_hash_ = 0;
};

/// In Python packages, on the loader's path, and in a toolkit.
std::vector<fs::path> folders_for(int major) {
  std::vector<fs::path> folders;
  for (const fs::path packages : runtime::library_folders()) {
    folders.push_back(packages / fmt::format("nvidia/cu{}/lib", major));
    folders.push_back(packages / "nvidia/cuda_nvrtc/lib");
  }
  folders.emplace_back();
  folders.push_back(fs::path(restride::settings().cuda_home) / "lib64");
  return folders;
}

}  // namespace

std::span<const SourceFile> kernel_files() {
  static constexpr std::array kFiles = {
#include "kernel_files.inc"
  };
  return kFiles;
}

std::string with_entry_point(std::string_view generated, int64_t inline_bytes) {
  return fmt::format("{}#define RESTRIDE_INLINE_TABLE_BYTES {}\n#include \"entry.cuh\"\n",
                     generated, inline_bytes);
}

std::string task_source(std::string_view name, uint32_t form) {
  return fmt::format(
      "#define RESTRIDE_TASK {0}\n#define RESTRIDE_KERNEL restride_{0}\n"
      "#define RESTRIDE_FORM {1}\n#include \"task_entry.cuh\"\n",
      name, form);
}

std::unique_ptr<Compiler> load_nvrtc(const std::string& path, int driver_version) {
  if (!path.empty()) {
    try {
      return std::make_unique<Nvrtc>(path);
    } catch (const DeviceError& error) {
      fail<DeviceError>("RESTRIDE_NVRTC names no NVRTC that can be loaded ({})", error.what());
    }
  }
  for (int major = driver_version / 1000; major >= kOldestNvrtc / 1000; --major) {
    for (const fs::path& folder : folders_for(major)) {
      try {
        return std::make_unique<Nvrtc>(folder / fmt::format("libnvrtc.so.{}", major));
      } catch (const DeviceError&) {
        continue;
      }
    }
  }
  fail<DeviceError>(
      "NVRTC is missing, or older than 12.3: install restride[cuda], or set RESTRIDE_NVRTC to the "
      "path of "
      "libnvrtc.so.{}",
      driver_version / 1000);
}

}  // namespace restride::cuda
