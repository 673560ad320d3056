#include "host_compiler.h"

#include <fmt/core.h>

#include "core/hash.h"
#include "run_block.h"
#include "run_warps.h"
#include "support.h"

namespace restride::test {
namespace {

constexpr const char* kMovesEntry = R"(#include "run_block.h"
extern "C" void restride_moves(const uint8_t* table, uint32_t block, uint8_t* shared) {
  restride::gpu::run_block<restride::gpu::Generated>(table, block, shared);
})";

constexpr const char* kTaskEntry = R"(#include "run_warps.h"
extern "C" void RESTRIDE_KERNEL(const uint8_t* argument, uint32_t block, uint8_t*) {
  restride::tasks::run_warps<restride::tasks::RESTRIDE_TASK>(argument, block);
})";

}  // namespace

std::string HostCompiler::compile(const std::string& source, int capability) const {
  namespace fs = std::filesystem;
  ++compilations;
  // NVRTC has faults of its own, which only its compiling of many kernels shows.
  if (const char* const path = std::getenv("RESTRIDE_TEST_NVRTC_TOO")) {
    static const auto nvrtc = cuda::load_nvrtc(path, /*driver_version=*/13000);
    nvrtc->compile(source, capability);
  }
  const bool is_task = source.starts_with("#define RESTRIDE_TASK");
  // One library serves all of a task's forms.
  const size_t entry = source.rfind("#define");
  const std::string text = source.substr(0, entry) + (is_task ? kTaskEntry : kMovesEntry);
  uint64_t hash = hash_of(text, hash_of(HOST_COMPILER));
  for (const cuda::SourceFile& file : cuda::kernel_files()) hash = hash_of(file.text, hash);

  // Libraries stay in the build folder, for other tests and later runs.
  const fs::path library = fs::path(EMULATED_KERNELS) / fmt::format("{:016x}.so", hash);
  if (!fs::exists(library)) {
    fs::create_directories(library.parent_path());
    const std::string own = fmt::format("{}.{}", library.native(), getpid());
    std::ofstream(own + ".cpp") << text;
    const std::string command = fmt::format(
        "'{0}' -std=c++20 -O1 -w -shared -fPIC -fno-strict-aliasing -ffp-contract=off "
        "-fsanitize=alignment -fsanitize-undefined-trap-on-error -I'{1}/src' -I'{1}/include' "
        "-I'{1}/tests/cpp/emulated' '{2}.cpp' -o '{2}'",
        HOST_COMPILER, PROJECT_FOLDER, own);
    // NOLINTNEXTLINE(bugprone-command-processor)
    if (std::system(command.c_str()) != 0) throw DeviceError("cannot compile " + own + ".cpp");
    fs::remove(own + ".cpp");
    fs::rename(own, library);
  }
  return fmt::format("{} {}",
                     is_task ? cuda::kTaskArgumentBytes
                             : std::stoi(source.substr(source.find("BYTES", entry) + 5)),
                     library.native());
}

}  // namespace restride::test
