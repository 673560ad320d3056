#pragma once

// The exceptions that restride throws. Python has each under the same name.

#include <new>
#include <stdexcept>
#include <string>

#include "restride/core/export.h"

namespace restride {

/// A bad argument or a malformed file.
class RESTRIDE_API ValueError : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

/// A dimension, index, rank or device outside its range.
class RESTRIDE_API IndexError : public std::out_of_range {
 public:
  using std::out_of_range::out_of_range;
};

class RESTRIDE_API MemoryError : public std::bad_alloc {
 public:
  explicit MemoryError(const std::string& message) : message_(message) {}
  const char* what() const noexcept override { return message_.what(); }

 private:
  std::runtime_error message_;  // a string whose copy cannot throw
};

/// A failed system call; `code()` is its errno.
class RESTRIDE_API OSError : public std::runtime_error {
 public:
  OSError(int code, const std::string& message) : std::runtime_error(message), code_(code) {}
  int code() const { return code_; }

 private:
  int code_;
};

/// The base of failures that are not the caller's mistake.
class RESTRIDE_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

class RESTRIDE_API DeviceError : public Error {
 public:
  using Error::Error;
};

/// Work on simulated devices that lacks an ordering it needs.
class RESTRIDE_API RaceError : public Error {
 public:
  using Error::Error;
};

/// The ranks of a group did not make the same call. Nothing was written, and the group still works.
class RESTRIDE_API MismatchError : public Error {
 public:
  using Error::Error;
};

/// A rank that the call needs has ended, or has left the group.
class RESTRIDE_API PeerLostError : public Error {
 public:
  using Error::Error;
};

class RESTRIDE_API TimeoutError : public Error {
 public:
  using Error::Error;
};

}  // namespace restride
