#pragma once

#include "restride/core/error.h"
#include "restride/dist/collectives.h"
#include "restride/dist/dist_tensor.h"
#include "restride/ops/cross_device.h"
#include "restride/ops/fuse.h"
#include "restride/ops/math.h"
#include "restride/ops/ops.h"
#include "restride/runtime/memory.h"
#include "restride/runtime/process.h"
#include "restride/runtime/simulate.h"
#include "restride/runtime/stream.h"
#include "restride/runtime/tensor.h"
