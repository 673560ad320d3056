#pragma once

// Only GPU compilers are told to unroll, because they keep an array in registers no other way.
#if defined(__CUDACC__) || defined(__SYCL_DEVICE_ONLY__)
#define RESTRIDE_UNROLL _Pragma("unroll")
#define RESTRIDE_UNROLL_BY_4 _Pragma("unroll 4")
#define RESTRIDE_NO_UNROLL _Pragma("unroll 1")
#else
#define RESTRIDE_UNROLL
#define RESTRIDE_UNROLL_BY_4
#define RESTRIDE_NO_UNROLL
#endif
