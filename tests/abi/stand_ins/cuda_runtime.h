#pragma once

// nccl.h takes this one type from the runtime's headers, which need the compiler's package too.

#include <cuda.h>

using cudaStream_t = CUstream;
