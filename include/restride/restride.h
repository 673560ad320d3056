#pragma once

#include "restride/core/error.h"
#include "restride/dist/dist_tensor.h"
#include "restride/ops/ops.h"
#include "restride/runtime/process.h"
#include "restride/runtime/tensor.h"
