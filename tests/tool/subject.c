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

__attribute__((noinline)) static void descend(void* buffer,
                                              int levels) { /* NOLINT(misc-no-recursion) */
  static volatile int returns;
  levels == 0 ? guilty_function(buffer) : descend(buffer, levels - 1);
  returns = returns + 1;
}

/* Two functions, of which one calls the other and that calls munmap. They are like the trampolines
 * of Python 3.12, which have neither unwind tables nor a frame pointer, and are named as those are.
 */
static void unmap_from_generated_code(void* buffer) {
  typedef struct {
    unsigned char bytes[32];
  } Code;
  const Code code = {{0x48,        0x83, 0xec, 8, 0xff, 0xd1, 0x48, 0x83, 0xc4, 8, 0xc3,
                      [16] = 0x48, 0x83, 0xec, 8, 0xff, 0xd2, 0x48, 0x83, 0xc4, 8, 0xc3}};
  union {
    Code* data;
    char* bytes;
    void (*call)(void*, size_t, int (*)(void*, size_t), char*);
  } made = {new_buffer()};
  char* name = NULL;
  *made.data = code;
  check(mprotect(made.data, kBytes, PROT_READ | PROT_EXEC) ||
        asprintf(&name, "/tmp/perf-%d.map", getpid()) < 0);
  FILE* map = fopen(name, "w");
  check(map == NULL);
  fprintf(map, "%p b py::outer:/home/a b/job.py\nnonsense\n%lx b py::inner:/home/a b/job.py\n",
          (void*)made.bytes, (unsigned long)(made.bytes + 16));
  fclose(map);
  free(name);
  made.call(buffer, kBytes, munmap, made.bytes + 16);
}

static void repeat(void) {
  const struct iovec range = {new_buffer(), kBytes};
  check(io_uring_queue_init(1, &ring, 0));
  for (int round = 0; round < 20; ++round) {
    check(io_uring_register_buffers(&ring, &range, 1)); /* the repeating line */
    check(io_uring_unregister_buffers(&ring));
  }
}

/* Twice, with the same addresses and indexes. */
static void unmap_many_at_once(void) {
  struct iovec ranges[16];
  check(io_uring_queue_init(1, &ring, 0));
  for (volatile int round = 0; round < 2; round = round + 1) {
    char* buffer = new_buffer();
    for (size_t index = 0; index < 16; ++index) {
      ranges[index] = (struct iovec){buffer + index * kBytes / 16, kBytes / 16};
    }
    check(io_uring_register_buffers(&ring, ranges, 16));
    guilty_function(buffer);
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
  } else if (strcmp(how, "deep") == 0 || strcmp(how, "generated") == 0) {
    void* buffer = new_buffer();
    pin(how, buffer);
    strcmp(how, "deep") == 0 ? descend(buffer, 100) : unmap_from_generated_code(buffer);
  } else if (strcmp(how, "many") == 0) {
    unmap_many_at_once();
  } else if (strcmp(how, "free") == 0) {
    void* block = malloc(64 << 20);
    pin(how, block);
    free(block);
  } else if (strcmp(how, "trim") == 0) {
    void* block = malloc(kBytes);
    pin(how, block);
    free(block);
    malloc_trim(0); /* the trimming line */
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
