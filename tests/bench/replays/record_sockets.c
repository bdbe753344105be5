/* Records the buffers that a server reads its requests into and writes its replies from. */
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include "tests/bench/replays/recorder.h"

static ssize_t transferred(ssize_t result, const struct iovec* parts) {
  for (size_t rest = result > 0 ? (size_t)result : 0; rest != 0; ++parts) {
    const size_t bytes = parts->iov_len < rest ? parts->iov_len : rest;
    record('t', parts->iov_base, bytes, 0);
    rest -= bytes;
  }
  record('c', NULL, 0, 0);
  return result;
}

#pragma GCC visibility push(default)

ssize_t read(int descriptor, void* buffer, size_t bytes) {
  return transferred(syscall(SYS_read, descriptor, buffer, bytes), &(struct iovec){buffer, bytes});
}

ssize_t write(int descriptor, const void* buffer, size_t bytes) {
  return transferred(syscall(SYS_write, descriptor, buffer, bytes),
                     &(struct iovec){(void*)buffer, bytes});
}

ssize_t writev(int descriptor, const struct iovec* parts, int count) {
  return transferred(syscall(SYS_writev, descriptor, parts, count), parts);
}

#pragma GCC visibility pop
