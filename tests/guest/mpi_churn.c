/* A plain two-rank MPI program. Rank 0 sends each large buffer twice, frees it and allocates
 * again. Rank 1 checks what arrives. The argument says how buffers go: "free", or "raw" for a
 * system call that no hook sees. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include <malloc.h>

enum { kBytes = 1 << 20, kRounds = 4, kSends = 2 };

static void raw_munmap(void* address) {
  long result = SYS_munmap;
  __asm__ volatile("syscall"
                   : "+a"(result)
                   : "D"(address), "S"((long)kBytes)
                   : "rcx", "r11", "memory");
  if (result != 0) abort();
}

static int exchange(int rank, char* buffer, char letter) {
  if (rank == 0) {
    memset(buffer, letter, kBytes); /* NOLINT(clang-analyzer-security.insecureAPI.*) */
    MPI_Ssend(buffer, kBytes, MPI_CHAR, 1, 0, MPI_COMM_WORLD);
    return 0;
  }
  MPI_Recv(buffer, kBytes, MPI_CHAR, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  return buffer[0] != letter || memcmp(buffer, buffer + 1, kBytes - 1) != 0;
}

int main(int argc, char** argv) {
  const int raw = argc > 1 && strcmp(argv[1], "raw") == 0;
  int rank = 0;
  int wrong = 0;
  char* buffer = NULL;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  mallopt(M_MMAP_THRESHOLD, kBytes / 2);
  for (int round = 0; round < kRounds; ++round) {
    buffer = raw ? mmap(buffer, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
                 : malloc(kBytes);
    for (int send = 0; send < kSends; ++send) {
      wrong += exchange(rank, buffer, (char)('a' + round * kSends + send));
    }
    if (raw) {
      raw_munmap(buffer);
    } else {
      free(buffer);
    }
  }
  if (rank == 1) printf("%d of %d messages were wrong\n", wrong, kRounds * kSends);
  MPI_Finalize();
  return 0;
}
