/* A plain two-rank MPI program that takes its buffers in several ways, one in each phase. Rank 0
 * prints a line for each: the name, the wrong messages, and each rank's kernel registrations. */
#define _GNU_SOURCE /* NOLINT(bugprone-reserved-identifier) */
#include <dlfcn.h>
#include <mpi.h>
#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/ib_user_verbs.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>

enum { kKiB = 1024, kRounds = 40, kRegisterMethod = 5 };

static int rank;
static long wrong;
static atomic_long registrations;

/* libibverbs sends either a method of its own, or the older command wrapped in one. */
static int registers(const struct ib_uverbs_ioctl_hdr* request) {
  if (request->object_id == UVERBS_OBJECT_MR) return request->method_id == kRegisterMethod;
  int found = 0;
  for (int index = 0; index < request->num_attrs; ++index) {
    found |= request->attrs[index].attr_id == UVERBS_ATTR_WRITE_CMD &&
             request->attrs[index].data == IB_USER_VERBS_CMD_REG_MR;
  }
  return found && request->object_id == UVERBS_OBJECT_DEVICE &&
         request->method_id == UVERBS_METHOD_INVOKE_WRITE;
}

/* Counts below every cache. */
int ioctl(int descriptor, unsigned long request, ...) {
  static int (*next)(int, unsigned long, void*);
  va_list rest;
  va_start(rest, request);
  void* argument = va_arg(rest, void*);
  va_end(rest);
  if (next == NULL) *(void**)&next = dlsym(RTLD_NEXT, "ioctl");
  const int counts = (unsigned)request == (unsigned)RDMA_VERBS_IOCTL && registers(argument);
  const int result = next(descriptor, request, argument);
  if (counts && result == 0) ++registrations;
  return result;
}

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

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  exchange(allocate(512), 512); /* the middleware registers its own buffers */
  for (char** phase = argv + 1; *phase != NULL; ++phase) {
    MPI_Barrier(MPI_COMM_WORLD);
    registrations = wrong = 0;
    if (strcmp(*phase, "one") == 0) one_buffer();
    if (strcmp(*phase, "heap") == 0) heap_buffers(96, 1);
    if (strcmp(*phase, "sizes") == 0) heap_buffers(126, 63);
    if (strcmp(*phase, "large") == 0) large_buffers();
    if (strcmp(*phase, "raw") == 0) raw_unmaps();
    const long own[2] = {wrong, registrations};
    long both[4] = {0};
    MPI_Gather(own, 2, MPI_LONG, both, 2, MPI_LONG, 0, MPI_COMM_WORLD);
    if (rank == 0) printf("phase %s %ld %ld %ld\n", *phase, both[2], both[1], both[3]);
  }
  MPI_Finalize();
  return 0;
}
