#include "backends/cuda/compiler.h"

#include <algorithm>
#include <array>
#include <filesystem>
#include <vector>

#include "backends/cuda/driver.h"
#include "core/hash.h"
#include "core/settings.h"
#include "core/shared_library.h"
#include "runtime/library_folders.h"

namespace restride::cuda {
namespace {

namespace fs = std::filesystem;

constexpr int kOldestMajor = 12;

class Nvrtc final : public Compiler {
 public:
  explicit Nvrtc(const std::string& path) {
    const SharedLibrary library(path);
    library.find(create_, "nvrtcCreateProgram");
    library.find(destroy_, "nvrtcDestroyProgram");
    library.find(compile_, "nvrtcCompileProgram");
    library.find(log_.size, "nvrtcGetProgramLogSize");
    library.find(log_.get, "nvrtcGetProgramLog");
    library.find(cubin_.size, "nvrtcGetCUBINSize");
    library.find(cubin_.get, "nvrtcGetCUBIN");
    library.find(ptx_.size, "nvrtcGetPTXSize");
    library.find(ptx_.get, "nvrtcGetPTX");

    Status (*version)(int*, int*) = nullptr;
    Status (*count_capabilities)(int*) = nullptr;
    Status (*list_capabilities)(int*) = nullptr;
    library.find(version, "nvrtcVersion");
    library.find(count_capabilities, "nvrtcGetNumSupportedArchs");
    library.find(list_capabilities, "nvrtcGetSupportedArchs");
    int count = 0;
    version(&major_, &minor_);
    count_capabilities(&count);
    capabilities_.resize(count);
    list_capabilities(capabilities_.data());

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
    Status status = create_(&program, source.c_str(), "restride.cu", static_cast<int>(names.size()),
                            texts.data(), names.data());
    if (status != kSuccess) fail<DeviceError>("{} cannot start (error {})", name(), status);
    const std::unique_ptr<Handle, Status (*)(Handle*)> owner(&program, destroy_);

    const std::vector<std::string> flags = options(capability);
    std::vector<const char*> pointers;
    pointers.reserve(flags.size());
    for (const std::string& flag : flags) pointers.push_back(flag.c_str());
    status = compile_(program, static_cast<int>(pointers.size()), pointers.data());
    if (status != kSuccess) {
      fail<DeviceError>("{} cannot compile a kernel (error {}):\n{}", name(), status,
                        log_.of(program).substr(0, 4000).c_str());
    }
    return (knows(capability) ? cubin_ : ptx_).of(program);
  }

 private:
  struct Output {
    Status (*size)(Handle, size_t*) = nullptr;
    Status (*get)(Handle, char*) = nullptr;

    std::string of(Handle program) const {
      size_t bytes = 0;
      size(program, &bytes);
      std::string text(bytes, '\0');
      get(program, text.data());
      return text;
    }
  };

  bool knows(int capability) const { return std::ranges::count(capabilities_, capability) > 0; }

  /// For a device that is newer than NVRTC, the driver finishes the compilation. A fused
  /// multiply-add would round differently from the CPU.
  std::vector<std::string> options(int capability) const {
    return {knows(capability) ? fmt::format("-arch=sm_{}", capability) : "-arch=compute_80",
            "-std=c++20", "-default-device", "-fmad=false", "-w"};
  }

  Status (*create_)(Handle*, const char*, const char*, int, const char* const*,
                    const char* const*) = nullptr;
  Status (*destroy_)(Handle*) = nullptr;
  Status (*compile_)(Handle, int, const char* const*) = nullptr;
  Output log_;
  Output cubin_;
  Output ptx_;
  int major_ = 0;
  int minor_ = 0;
  std::vector<int> capabilities_;
  uint64_t files_hash_ = 0;
};

/// In Python packages, on the loader's path, and in a toolkit.
std::vector<fs::path> folders_for(int major) {
  std::vector<fs::path> folders;
  for (const fs::path packages : library_folders()) {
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
  for (int major = driver_version / 1000; major >= kOldestMajor; --major) {
    for (const fs::path& folder : folders_for(major)) {
      try {
        return std::make_unique<Nvrtc>(folder / fmt::format("libnvrtc.so.{}", major));
      } catch (const DeviceError&) {
        continue;
      }
    }
  }
  fail<DeviceError>(
      "NVRTC is missing: install restride[cuda], or set RESTRIDE_NVRTC to the path of "
      "libnvrtc.so.{}",
      driver_version / 1000);
}

}  // namespace restride::cuda
