/* Records the buffers that a program gives to MPI. Its datatypes must be contiguous. */
#include <mpi.h>

#include "tests/bench/replays/recorder.h"

static void transfer(const void* buffer, int count, MPI_Datatype type) {
  int each = 0;
  PMPI_Type_size(type, &each);
  record('t', buffer, (size_t)count * (size_t)each, 0);
}

static int complete(int result) {
  record('c', NULL, 0, 0);
  return result;
}

int MPI_Isend(const void* buffer, int count, MPI_Datatype type, int peer, int tag, MPI_Comm group,
              MPI_Request* request) {
  transfer(buffer, count, type);
  return PMPI_Isend(buffer, count, type, peer, tag, group, request);
}

int MPI_Irecv(void* buffer, int count, MPI_Datatype type, int peer, int tag, MPI_Comm group,
              MPI_Request* request) {
  transfer(buffer, count, type);
  return PMPI_Irecv(buffer, count, type, peer, tag, group, request);
}

int MPI_Waitall(int count, MPI_Request* requests, MPI_Status* statuses) {
  return complete(PMPI_Waitall(count, requests, statuses));
}

int MPI_Allreduce(const void* own, void* all, int count, MPI_Datatype type, MPI_Op operation,
                  MPI_Comm group) {
  transfer(own, count, type);
  transfer(all, count, type);
  return complete(PMPI_Allreduce(own, all, count, type, operation, group));
}
