#pragma once

// The part of MPI that we use. It is loaded on first use, so both of its binary interfaces are
// declared here: Open MPI's handles are the addresses of symbols, and those of MPICH and its kin
// are numbers. tests/abi holds them against both mpi.h.

#include <array>
#include <cstdint>

namespace restride::mpi {

inline constexpr int kThreadSerialized = 2;
inline constexpr int kThreadMultiple = 3;

template <class Handle>
struct Constants {
  Handle world;
  Handle byte;
  Handle errors_return;
};
inline constexpr Constants<int> kMpichConstants = {0x44000000, 0x4c00010d, 0x54000001};
inline constexpr Constants<const char*> kOpenMpiSymbols = {"ompi_mpi_comm_world", "ompi_mpi_byte",
                                                           "ompi_mpi_errors_return"};

/// Room for either's MPI_Status.
using StatusSpace = std::array<int64_t, 8>;

/// (our name, the library's, parameters)
#define RESTRIDE_MPI_FUNCTIONS(X)                                                                \
  X(initialized, MPI_Initialized, int* answer)                                                   \
  X(init_thread, MPI_Init_thread, int* count, char*** arguments, int wanted, int* level)         \
  X(query_thread, MPI_Query_thread, int* level)                                                  \
  X(duplicate, MPI_Comm_dup, Handle communicator, Handle* copy)                                  \
  X(set_error_handler, MPI_Comm_set_errhandler, Handle communicator, Handle handler)             \
  X(rank, MPI_Comm_rank, Handle communicator, int* rank)                                         \
  X(size, MPI_Comm_size, Handle communicator, int* size)                                         \
  X(isend, MPI_Isend, void*, int count, Handle type, int peer, int tag, Handle, Handle* request) \
  X(irecv, MPI_Irecv, void*, int count, Handle type, int peer, int tag, Handle, Handle* request) \
  X(test, MPI_Test, Handle* request, int* is_done, void* status)                                 \
  X(cancel, MPI_Cancel, Handle* request)                                                         \
  X(free, MPI_Request_free, Handle* request)                                                     \
  X(finalized, MPI_Finalized, int* answer)                                                       \
  X(finalize, MPI_Finalize, )

template <class Handle>
struct Functions {
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define RESTRIDE_DECLARE(name, symbol, ...) int (*name)(__VA_ARGS__) = nullptr;
  RESTRIDE_MPI_FUNCTIONS(RESTRIDE_DECLARE)
#undef RESTRIDE_DECLARE
};

}  // namespace restride::mpi
