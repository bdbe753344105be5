/* A plain two-rank MPI program that takes its buffers in several ways, one in each phase. Rank 0
 * prints a line for each: the name, the wrong messages, and each rank's kernel registrations. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "tests/guest/kernel_registrations.h"

enum { kKiB = 1024, kRounds = 40 };

static int rank;
static long wrong;

static void exchange(char* buffer, int kibibytes) {
  static int messages;
  const size_t bytes = (size_t)kibibytes * kKiB;
  const char letter = (char)(1 + messages++ % 120);
  if (rank == 0) {
    memset(buffer, letter, bytes);
    MPI_Ssend(buffer, (int)bytes, MPI_CHAR, 1, 0, MPI_COMM_WORLD);
    return;
  }
  MPI_Recv(buffer, (int)bytes, MPI_CHAR, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  wrong += buffer[0] != letter || memcmp(buffer, buffer + 1, bytes - 1) != 0;
}

static char* allocate(int kibibytes) { return malloc((size_t)kibibytes * kKiB); }

static void one_buffer(void) {
  static char* buffer;
  buffer = allocate(96);
  for (int round = 0; round < kRounds; ++round) exchange(buffer, 96);
}

/* A block that stays keeps glibc from trimming the heap under them. All have one size, so that
 * the count does not depend on where malloc puts them, and the messages use a part. */
static void heap_buffers(int largest, int sizes) {
  static char* stays;
  char* room = allocate(127);
  stays = allocate(127);
  free(room);
  for (int round = 0; round < kRounds && stays != NULL; ++round) {
    char* buffer = allocate(largest);
    exchange(buffer, largest - round * 7 % sizes);
    free(buffer);
  }
}

static void large_buffers(void) {
  for (int round = 0; round < kRounds / 2; ++round) {
    char* buffer = allocate(1024);
    exchange(buffer, 1024);
    free(buffer);
  }
}

/* The address comes back at once, after a system call that no hook sees. */
static void raw_unmaps(void) {
  char* buffer = NULL;
  for (int round = 0; round < 2 * kRounds; ++round) {
    buffer = mmap(buffer, 256L * kKiB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    exchange(buffer, 256);
    long result = SYS_munmap;
    __asm__ volatile("syscall"
                     : "+a"(result)
                     : "D"(buffer), "S"(256L * kKiB)
                     : "rcx", "r11", "memory");
  }
}

/* The only phase with a bug. The peer comes for the bytes when they have gone. */
static void unmap_before_the_wait(void) {
  const int bytes = 1024 * kKiB;
  char* buffer = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (rank == 1) {
    sleep(1);
    MPI_Recv(buffer, bytes, MPI_CHAR, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    return;
  }
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Isend(buffer, bytes, MPI_CHAR, 1, 0, MPI_COMM_WORLD, &request);
  munmap(buffer, bytes);
  MPI_Wait(&request, MPI_STATUS_IGNORE);
}

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  exchange(allocate(512), 512); /* the middleware registers its own buffers */
  for (char** phase = argv + 1; *phase != NULL; ++phase) {
    MPI_Barrier(MPI_COMM_WORLD);
    const long before = kernel_registrations();
    wrong = 0;
    if (strcmp(*phase, "one") == 0) one_buffer();
    if (strcmp(*phase, "heap") == 0) heap_buffers(96, 1);
    if (strcmp(*phase, "sizes") == 0) heap_buffers(126, 63);
    if (strcmp(*phase, "large") == 0) large_buffers();
    if (strcmp(*phase, "raw") == 0) raw_unmaps();
    if (strcmp(*phase, "early") == 0) unmap_before_the_wait();
    const long own[2] = {wrong, kernel_registrations() - before};
    long both[4] = {0};
    MPI_Gather(own, 2, MPI_LONG, both, 2, MPI_LONG, 0, MPI_COMM_WORLD);
    if (rank == 0) printf("phase %s %ld %ld %ld\n", *phase, both[2], both[1], both[3]);
  }
  MPI_Finalize();
  return 0;
}
