#pragma once

// The tests look inside every layer, and name what they find without its namespace.

namespace restride {

namespace plan {}
namespace runtime {}
namespace ops {}
namespace distributed {}
namespace checkpoint {}

namespace test {
using namespace plan;
using namespace runtime;
using namespace ops;
using namespace distributed;
using namespace checkpoint;
}  // namespace test

}  // namespace restride
