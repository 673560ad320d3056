#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <ostream>
#include <random>
#include <string>
#include <vector>

#include "core/arithmetic.h"
#include "layers.h"
#include "restride/restride.h"

namespace restride {

inline std::ostream& operator<<(std::ostream& out, const Dims& dims) {
  return out << to_string(dims);
}

namespace test {

/// A costly sweep takes one case in `period`. RESTRIDE_TEST_ONE_IN sets that for them all.
inline bool is_sampled(int64_t index, int64_t period) {
  const char* const wanted = std::getenv("RESTRIDE_TEST_ONE_IN");
  return index % (wanted != nullptr ? std::stoi(wanted) : period) == 0;
}

class Random {
 public:
  explicit Random(uint64_t seed) : engine_(seed) {}

  uint64_t bits() { return engine_(); }
  /// Both ends included.
  int64_t between(int64_t low, int64_t high) {
    return low + static_cast<int64_t>(bits() % (high - low + 1));
  }
  bool one_in(int64_t n) { return between(1, n) == 1; }
  template <class T>
  T pick(const std::vector<T>& options) {
    return options[bits() % options.size()];
  }
  Dims permutation(int size) {
    Dims order;
    for (int i = 0; i < size; ++i) order.insert(static_cast<int>(between(0, i)), i);
    return order;
  }

 private:
  std::mt19937_64 engine_;
};

/// The message of the exception that `work` throws, or "nothing thrown".
template <class Exception = ValueError, class Work>
std::string message_of(const Work& work) {
  try {
    work();
  } catch (const Exception& error) {
    return error.what();
  }
  return "nothing thrown";
}

inline testing::AssertionResult contains(const std::string& text, const std::string& part) {
  if (text.find(part) != std::string::npos) return testing::AssertionSuccess();
  return testing::AssertionFailure() << '"' << text << "\" lacks \"" << part << '"';
}

/// Every element's offset, in row-major order.
inline std::vector<int64_t> offsets_of(const Layout& layout) {
  std::vector<int64_t> offsets;
  offsets.reserve(layout.numel());
  for (int64_t i = 0; i < layout.numel(); ++i) {
    offsets.push_back(layout.offset() + dot(unravel(i, layout.shape()), layout.strides()));
  }
  return offsets;
}

/// int32 elements 0, 1, 2, ...
inline Tensor iota(const Dims& shape) {
  Tensor result = empty(shape, DType::kInt32);
  for (int32_t i = 0; i < result.numel(); ++i) static_cast<int32_t*>(result.data_ptr())[i] = i;
  return result;
}

inline Device sim_device(int index) { return {DeviceType::kSim, index}; }

inline std::vector<int32_t> values_of(const Tensor& anywhere) {
  const Tensor tensor = anywhere.to(Device());
  std::vector<int32_t> values;
  for (const int64_t offset : offsets_of(tensor.layout())) {
    values.push_back(static_cast<int32_t*>(tensor.data_ptr())[offset - tensor.layout().offset()]);
  }
  return values;
}

class TempFolder {
 public:
  TempFolder() {
    std::string name = std::filesystem::temp_directory_path() / "restride-test-XXXXXX";
    if (mkdtemp(name.data()) == nullptr) throw std::runtime_error("no temporary folder");
    path_ = name;
  }
  ~TempFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }
  TempFolder(const TempFolder&) = delete;
  TempFolder& operator=(const TempFolder&) = delete;

  std::filesystem::path operator/(const std::string& name) const { return path_ / name; }
  void write(const std::string& name, const std::string& content) const {
    std::filesystem::create_directories((path_ / name).parent_path());
    std::ofstream(path_ / name, std::ios::binary) << content;
  }

 private:
  std::filesystem::path path_;
};

}  // namespace test
}  // namespace restride
