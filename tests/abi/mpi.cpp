#define OMPI_SKIP_MPICXX
#define MPICH_SKIP_MPICXX
#include <mpi.h>

#include <string_view>

#include "comm/mpi_abi.h"
#include "same_abi.h"

namespace restride::mpi {

#ifdef OPEN_MPI
using Handle = void*;
#define TEXT(...) #__VA_ARGS__
#define NAMES(constant, symbol) \
  (std::string_view(TEXT(constant)).find(symbol) != std::string_view::npos)
static_assert(NAMES(MPI_COMM_WORLD, kOpenMpiSymbols.world));
static_assert(NAMES(MPI_BYTE, kOpenMpiSymbols.byte));
static_assert(NAMES(MPI_ERRORS_RETURN, kOpenMpiSymbols.errors_return));
#else
using Handle = int;
static_assert(kMpichConstants.world == MPI_COMM_WORLD);
static_assert(kMpichConstants.byte == MPI_BYTE);
static_assert(kMpichConstants.errors_return == MPI_ERRORS_RETURN);
#endif

#define CHECK(name, symbol, ...) SAME_FUNCTION(Functions<Handle>::name, symbol)
RESTRIDE_MPI_FUNCTIONS(CHECK)

static_assert(kThreadSerialized == MPI_THREAD_SERIALIZED && kThreadMultiple == MPI_THREAD_MULTIPLE);
static_assert(sizeof(StatusSpace) >= sizeof(MPI_Status));

}  // namespace restride::mpi
