#define OMPI_SKIP_MPICXX
#define MPICH_SKIP_MPICXX
#include <mpi.h>

#include <string_view>

#include "distributed/transport/mpi/mpi_abi.h"
#include "same_abi.h"

namespace restride::distributed::mpi {

#define TEXT(...) #__VA_ARGS__
#define NAMES(constant, symbol) \
  (std::string_view(TEXT(constant)).find(symbol) != std::string_view::npos)

#ifdef OPEN_MPI
using Handle = void*;
static_assert(NAMES(MPI_COMM_WORLD, kOpenMpiSymbols.world));
static_assert(NAMES(MPI_BYTE, kOpenMpiSymbols.byte));
static_assert(NAMES(MPI_ERRORS_RETURN, kOpenMpiSymbols.errors_return));
static_assert(NAMES(MPI_SUM, kOpenMpiSymbols.sum));
static_assert(NAMES(MPI_FLOAT, kOpenMpiSymbols.float32));
static_assert(NAMES(MPI_DOUBLE, kOpenMpiSymbols.float64));
static_assert(NAMES(MPI_INT32_T, kOpenMpiSymbols.int32));
static_assert(NAMES(MPI_INT64_T, kOpenMpiSymbols.int64));
static_assert(NAMES(MPI_IN_PLACE, ") 1") && kOpenMpiInPlace == 1);
#else
using Handle = int;
static_assert(kMpichConstants.world == MPI_COMM_WORLD);
static_assert(kMpichConstants.byte == MPI_BYTE);
static_assert(kMpichConstants.errors_return == MPI_ERRORS_RETURN);
static_assert(kMpichConstants.sum == MPI_SUM);
static_assert(kMpichConstants.float32 == MPI_FLOAT);
static_assert(kMpichConstants.float64 == MPI_DOUBLE);
static_assert(kMpichConstants.int32 == MPI_INT32_T);
static_assert(kMpichConstants.int64 == MPI_INT64_T);
static_assert(NAMES(MPI_IN_PLACE, ") -1") && kMpichInPlace == -1);
#endif

#define CHECK(name, symbol, ...) SAME_FUNCTION(Functions<Handle>::name, symbol)
RESTRIDE_MPI_FUNCTIONS(CHECK)

static_assert(kThreadSerialized == MPI_THREAD_SERIALIZED && kThreadMultiple == MPI_THREAD_MULTIPLE);
static_assert(sizeof(StatusSpace) >= sizeof(MPI_Status));

}  // namespace restride::distributed::mpi
