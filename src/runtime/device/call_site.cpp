#include "runtime/device/call_site.h"

#include <fmt/core.h>

#include "core/text.h"

namespace restride::runtime {

std::string to_string(const CallSite& site) {
  const auto text_of = [](SourceLine source) {
    return fmt::format("{}:{}", escape(source.file), source.line);
  };
  if (site.program.file == nullptr) return "an unknown line";
  if (site.library.file == nullptr) return text_of(site.program);
  return fmt::format("{}, in {}", text_of(site.program), text_of(site.library));
}

}  // namespace restride::runtime
