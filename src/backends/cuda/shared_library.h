#pragma once

#include <dlfcn.h>

#include <string>

#include "core/check.h"
#include "core/text.h"

namespace restride::cuda {

/// A library that is opened at run time, and never closed. Failures throw DeviceError.
class SharedLibrary {
 public:
  explicit SharedLibrary(const std::string& name)
      : name_(name), handle_(dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL)) {
    if (handle_ == nullptr) fail<DeviceError>("{}", escape(dlerror()));
  }

  template <class Function>
  void find(Function*& function, const char* symbol) const {
    function = reinterpret_cast<Function*>(dlsym(handle_, symbol));
    if (function == nullptr) fail<DeviceError>("{} is too old: it lacks {}", quote(name_), symbol);
  }

 private:
  std::string name_;
  void* handle_;
};

}  // namespace restride::cuda
