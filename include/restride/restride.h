#pragma once

// The whole public interface.

#include "restride/checkpoint/checkpoint.h"
#include "restride/checkpoint/format.h"
#include "restride/checkpoint/reshard.h"
#include "restride/checkpoint/weight_sync.h"
#include "restride/core/error.h"
#include "restride/distributed/collectives.h"
#include "restride/distributed/dist_tensor.h"
#include "restride/distributed/group.h"
#include "restride/ops/cross_device.h"
#include "restride/ops/fuse.h"
#include "restride/ops/math.h"
#include "restride/ops/ops.h"
#include "restride/runtime/memory.h"
#include "restride/runtime/process.h"
#include "restride/runtime/simulate.h"
#include "restride/runtime/stream.h"
#include "restride/runtime/tensor.h"
#include "restride/sparse/collections.h"
#include "restride/sparse/ops.h"
