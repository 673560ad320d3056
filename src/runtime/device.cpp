#include "restride/runtime/device.h"

#include <algorithm>
#include <array>
#include <limits>

#include "core/check.h"
#include "core/text.h"

namespace restride {
namespace {

constexpr std::array<std::string_view, 4> kTypeNames = {"cpu", "sim", "cuda", "xpu"};

}  // namespace

Device parse_device(std::string_view name) {
  const std::vector<std::string_view> fields = split(name, ':');
  const auto* type = std::ranges::find(kTypeNames, fields[0]);
  const std::optional<int64_t> index = fields.size() == 1 ? 0 : parse_int(fields[1]);
  RESTRIDE_CHECK(type != kTypeNames.end() && fields.size() <= 2 && index && *index >= 0 &&
                     *index <= std::numeric_limits<int>::max(),
                 "device {} is not cpu, sim:N, cuda:N or xpu:N", quote(name));
  return {static_cast<DeviceType>(type - kTypeNames.begin()), static_cast<int>(index.value_or(0))};
}

std::string to_string(Device device) {
  if (device == Device()) return "cpu";
  return fmt::format("{}:{}", kTypeNames[static_cast<size_t>(device.type)], device.index);
}

}  // namespace restride
