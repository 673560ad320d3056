#pragma once

// Loads drivers and engines on first use, so that the package needs none of them to start.

#include <dlfcn.h>

#include <string>

#include "core/check.h"
#include "core/text.h"

namespace restride {

/// A library that is opened at run time, and never closed. Failures throw DeviceError.
class SharedLibrary {
 public:
  explicit SharedLibrary(const std::string& name, int flags = RTLD_LOCAL)
      : name_(name), handle_(dlopen(name.c_str(), RTLD_NOW | flags)) {
    if (handle_ == nullptr) fail<DeviceError>("{}", escape(dlerror()));
  }

  /// Null if there is none.
  void* address_of(const char* symbol) const { return dlsym(handle_, symbol); }

  template <class Function>
  void find(Function*& function, const char* symbol) const {
    function = reinterpret_cast<Function*>(address_of(symbol));
    if (function == nullptr) fail<DeviceError>("{} is too old: it lacks {}", quote(name_), symbol);
  }

 private:
  std::string name_;
  void* handle_;
};

}  // namespace restride
