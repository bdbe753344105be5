/* Two ranks exchange large messages. With an argument, each frees a buffer before MPI_Wait. */
#include <malloc.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { kBytes = 1 << 20 };

static void exchange(int peer) {
  char* out = calloc(1, kBytes);
  char* in = calloc(1, kBytes);
  MPI_Request requests[2];
  MPI_Irecv(in, kBytes, MPI_CHAR, peer, 0, MPI_COMM_WORLD, &requests[0]);
  MPI_Isend(out, kBytes, MPI_CHAR, peer, 0, MPI_COMM_WORLD, &requests[1]);
  MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
  MPI_Allreduce(out, in, kBytes / 8, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
  free(out);
  free(in);
}

static void free_too_early(int peer) {
  char* out = calloc(1, kBytes);
  char* in = calloc(1, kBytes);
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Isend(out, kBytes, MPI_CHAR, peer, 1, MPI_COMM_WORLD, &request);
  free(out); /* 2 errors: freed while a (UCX|libfabric) send of 1 MiB .* in 2 processes */
  MPI_Barrier(MPI_COMM_WORLD);
  MPI_Recv(in, kBytes, MPI_CHAR, peer, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  MPI_Wait(&request, MPI_STATUS_IGNORE);

  MPI_Irecv(in, kBytes, MPI_CHAR, peer, 2, MPI_COMM_WORLD, &request);
  free(in); /* 2 errors: freed while a (UCX|libfabric) receive of 1 MiB */
  MPI_Cancel(&request);
  MPI_Wait(&request, MPI_STATUS_IGNORE);
}

int main(int argc, char** argv) {
  int rank = 0;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  mallopt(M_MMAP_THRESHOLD, kBytes / 2);
  for (int round = 0; round < 3; ++round) exchange(1 - rank);
  if (argc > 1) free_too_early(1 - rank);
  MPI_Finalize();
  if (rank == 0) puts("finished");
  return 0;
}
