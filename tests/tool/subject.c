/* An unmodified program for the tool to watch. It does not link pinwatch. */
#define _GNU_SOURCE /* NOLINT(bugprone-reserved-identifier) */
#include <dirent.h>
#include <liburing.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <malloc.h>

enum { kBytes = 65536 };

static struct io_uring ring;

static void check(int failed) {
  if (failed) abort();
}

static void* new_buffer(void) {
  void* buffer = mmap(NULL, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  check(buffer == MAP_FAILED);
  return buffer;
}

__attribute__((noinline)) static void pin(const char* how, void* buffer) {
  const struct iovec range = {buffer, kBytes};
  check(io_uring_queue_init(1, &ring, 0));
  if (strcmp(how, "syscall") == 0) {
    check(syscall(SYS_io_uring_register, ring.ring_fd, IORING_REGISTER_BUFFERS, &range, 1) != 0);
  } else if (strcmp(how, "update") == 0) {
    check(io_uring_register_buffers_sparse(&ring, 8));
    check(io_uring_register_buffers_update_tag(&ring, 5, &range, NULL, 1) != 1);
  } else {
    check(io_uring_register_buffers(&ring, &range, 1)); /* the registering line */
  }
  printf("%p %d\n", buffer, getpid());
}

__attribute__((noinline)) static void guilty_function(void* buffer) {
  check(munmap(buffer, kBytes)); /* the guilty line */
}

static void repeat(void) {
  const struct iovec range = {new_buffer(), kBytes};
  check(io_uring_queue_init(1, &ring, 0));
  for (int round = 0; round < 20; ++round) {
    check(io_uring_register_buffers(&ring, &range, 1)); /* the repeating line */
    check(io_uring_unregister_buffers(&ring));
  }
}

/* The limit is the user's, so other processes may have taken too much of it. */
static void pin_nearly_all(void) {
  struct rlimit limit;
  check(getrlimit(RLIMIT_MEMLOCK, &limit));
  struct iovec ranges[2] = {{malloc(3 << 19), 3 << 19}, {malloc(1 << 11), 1 << 11}};
  limit.rlim_cur = 7 << 18;
  check(io_uring_queue_init(1, &ring, 0) || setrlimit(RLIMIT_MEMLOCK, &limit));
  if (io_uring_register_buffers(&ring, ranges, 2) != 0) exit(77); /* the greedy line */
  io_uring_queue_exit(&ring);
  free(ranges[0].iov_base);
  free(ranges[1].iov_base);
}

/* From now on the other threads run only while this one waits. */
static void outrun_other_threads(void) {
  cpu_set_t one;
  CPU_ZERO(&one);
  CPU_SET((size_t)sched_getcpu(), &one);
  DIR* threads = opendir("/proc/self/task");
  check(threads == NULL);
  for (const struct dirent* entry = NULL; (entry = readdir(threads)) != NULL;) {
    const pid_t id = (pid_t)strtol(entry->d_name, NULL, 10);
    const struct sched_param lowest = {0};
    if (id == 0) continue;
    check(sched_setaffinity(id, sizeof(one), &one));
    if (id != syscall(SYS_gettid)) check(sched_setscheduler(id, SCHED_IDLE, &lowest));
  }
  closedir(threads);
}

int main(int argc, char** argv) {
  const char* how = argc > 1 ? argv[1] : "";
  if (strcmp(how, "flood") == 0) {
    for (long round = strtol(argv[2], NULL, 10); round > 0; --round) guilty_function(new_buffer());
  } else if (strcmp(how, "repeat") == 0) {
    repeat();
  } else if (strcmp(how, "greedy") == 0) {
    pin_nearly_all();
  } else if (strcmp(how, "trim") == 0) {
    void* block = malloc(kBytes);
    pin(how, block);
    free(block); /* the freeing line */
    malloc_trim(0);
  } else {
    void* buffer = new_buffer();
    pin(how, buffer);
    if (strcmp(how, "unregister") == 0) check(io_uring_unregister_buffers(&ring));
    if (strcmp(how, "exit") == 0) io_uring_queue_exit(&ring);
    if (strncmp(how, "hasty", 5) == 0) outrun_other_threads();
    guilty_function(buffer);
    if (strcmp(how, "hasty-unregister") == 0) check(io_uring_unregister_buffers(&ring));
  }
  return 0;
}
