#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "restride/core/dims.h"
#include "restride/runtime/device.h"

namespace restride {

/// Devices on a grid. Ranks number it in row-major order, and a device may repeat.
class RESTRIDE_API Mesh {
 public:
  /// Without a shape the mesh has one axis. Names, if given, are distinct and one per axis.
  explicit Mesh(std::vector<Device> devices, const std::optional<Dims>& shape = std::nullopt,
                std::vector<std::string> names = {});

  const std::vector<Device>& devices() const { return *devices_; }
  const Dims& shape() const { return shape_; }
  const std::vector<std::string>& names() const { return names_; }
  int ndim() const { return shape_.size(); }
  int64_t size() const { return std::ssize(*devices_); }

  /// Names are only labels, and do not count.
  friend bool operator==(const Mesh& a, const Mesh& b) {
    return a.shape_ == b.shape_ && (a.devices_ == b.devices_ || *a.devices_ == *b.devices_);
  }

 private:
  std::shared_ptr<const std::vector<Device>> devices_;
  Dims shape_;
  std::vector<std::string> names_;
};

}  // namespace restride
