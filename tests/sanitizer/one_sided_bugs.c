/* Two ranks put and get large buffers, and complete them in each way that MPI has. With an
 * argument, each also frees the origin of a put before that. */
#include <malloc.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { kBytes = 1 << 20 };

static MPI_Win window;
static int peer;

static char* put(void) {
  char* origin = calloc(1, kBytes);
  MPI_Put(origin, kBytes, MPI_CHAR, peer, 0, kBytes, MPI_CHAR, window);
  return origin;
}

static void correct(void) {
  MPI_Win_fence(0, window);
  char* origin = put();
  MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
  free(origin);

  MPI_Win_lock(MPI_LOCK_SHARED, peer, 0, window);
  origin = put();
  MPI_Win_flush_local(peer, window);
  free(origin);
  MPI_Win_flush(peer, window);
  MPI_Request request = MPI_REQUEST_NULL;
  origin = calloc(1, kBytes);
  MPI_Rget(origin, kBytes, MPI_CHAR, peer, 0, kBytes, MPI_CHAR, window, &request);
  MPI_Wait(&request, MPI_STATUS_IGNORE); /* NOLINT(clang-analyzer-optin.mpi.MPI-Checker) */
  free(origin);
  origin = put();
  MPI_Win_unlock(peer, window);
  free(origin);
  MPI_Barrier(MPI_COMM_WORLD);
}

static void free_too_early(void) {
  MPI_Win_lock(MPI_LOCK_SHARED, peer, 0, window);
  char* origin = put();
  MPI_Win_flush(peer, window); /* so that the lock is held, and the next put is not put off */
  free(origin);
  origin = put();
  free(origin); /* 2 errors: freed while a (UCX|libfabric) write of .* in 2 processes */
  MPI_Win_unlock(peer, window);
}

int main(int argc, char** argv) {
  int rank = 0;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  peer = 1 - rank;
  mallopt(M_MMAP_THRESHOLD, kBytes / 2);
  char* exposed = calloc(1, kBytes);
  MPI_Win_create(exposed, kBytes, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
  correct();
  if (argc > 1) free_too_early();
  MPI_Win_free(&window);
  free(exposed);
  MPI_Finalize();
  if (rank == 0) puts("finished");
  return 0;
}
