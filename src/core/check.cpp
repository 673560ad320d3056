#include "core/check.h"

namespace restride {
namespace {

template <class Exception>
void name_in(std::string_view op, const Exception& error) {
  const std::string_view message = error.what();
  if (!message.starts_with(op)) fail<Exception>("{}: {}", op, message);
}

}  // namespace

void rethrow_naming(std::string_view op) {
  try {
    throw;
  } catch (const DeviceError& error) {
    name_in(op, error);
    throw;
  } catch (const MemoryError& error) {
    name_in(op, error);
    throw;
  }
}

}  // namespace restride
