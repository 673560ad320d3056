// libFuzzer drives this in CI. tests/python/test_bad_pickles.py mutates whole checkpoints.

#include <cstdlib>

#include "checkpoint/formats/pickle_limits.h"
#include "restride/core/error.h"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using restride::checkpoint::check_pickle;
  const std::string_view bytes(reinterpret_cast<const char*>(data), size);
  try {
    const auto length = static_cast<size_t>(check_pickle(bytes).value_or(0));
    // It ends in STOP, and no sooner.
    if (length > 0 && (bytes.at(length - 1) != '.' || check_pickle(bytes.substr(0, length - 1)))) {
      std::abort();
    }
  } catch (const restride::ValueError& error) {
    if (std::string_view(error.what()).find('\n') != std::string_view::npos) std::abort();
  }
  return 0;
}
