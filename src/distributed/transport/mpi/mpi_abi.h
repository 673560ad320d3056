#pragma once

// The part of MPI that we use. It is loaded on first use, so both of its binary interfaces are
// declared here: Open MPI's handles are the addresses of symbols, and those of MPICH and its kin
// are numbers. tests/abi holds them against both mpi.h.

#include <array>
#include <cstdint>

namespace restride::distributed::mpi {

inline constexpr int kThreadSerialized = 2;
inline constexpr int kThreadMultiple = 3;

template <class Handle>
struct Constants {
  Handle world;
  Handle byte;
  Handle errors_return;
  Handle sum;
  Handle float32;
  Handle float64;
  Handle int32;
  Handle int64;
};
inline constexpr Constants<int> kMpichConstants = {0x44000000, 0x4c00010d, 0x54000001, 0x58000003,
                                                   0x4c00040a, 0x4c00080b, 0x4c000439, 0x4c00083a};
inline constexpr Constants<const char*> kOpenMpiSymbols = {
    "ompi_mpi_comm_world", "ompi_mpi_byte",   "ompi_mpi_errors_return", "ompi_mpi_op_sum",
    "ompi_mpi_float",      "ompi_mpi_double", "ompi_mpi_int32_t",       "ompi_mpi_int64_t"};
inline constexpr intptr_t kMpichInPlace = -1;
inline constexpr intptr_t kOpenMpiInPlace = 1;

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
  X(group_of, MPI_Comm_group, Handle communicator, Handle* group)                                \
  X(subgroup, MPI_Group_incl, Handle group, int count, const int* ranks, Handle* part)           \
  X(free_group, MPI_Group_free, Handle* group)                                                   \
  X(create, MPI_Comm_create_group, Handle communicator, Handle group, int tag, Handle* part)     \
  X(free_communicator, MPI_Comm_free, Handle* communicator)                                      \
  X(iallreduce, MPI_Iallreduce, const void*, void*, int count, Handle type, Handle op, Handle,   \
    Handle* request)                                                                             \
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

}  // namespace restride::distributed::mpi
