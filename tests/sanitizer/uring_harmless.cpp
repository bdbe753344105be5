// Correct uses of io_uring's fixed buffers, which the tool must neither break nor report. It runs
// the one that its argument names.
#include <liburing.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <fstream>
#include <string>

#include "tests/sanitizer/common.h"

namespace {

io_uring ring{};

void pin(void* buffer, size_t bytes = kLarge) {
  const iovec whole{buffer, bytes};
  need(io_uring_register_buffers(&ring, &whole, 1) == 0);
}
void unpin() { need(io_uring_unregister_buffers(&ring) == 0); }

size_t kibibytes_of(const std::string& field) {
  std::ifstream status("/proc/self/status");
  size_t value = 0;
  for (std::string word; status >> word;) {
    if (word == field) status >> value;
  }
  return value;
}

void transfers(long rounds) {
  char* const buffer = map_pages(kLarge);
  const int zeroes = open("/dev/zero", O_RDONLY);
  pin(buffer);
  for (io_uring_cqe* completion = nullptr; rounds > 0; --rounds) {
    io_uring_prep_read_fixed(io_uring_get_sqe(&ring), zeroes, buffer, 8, 0, 0);
    need(io_uring_submit(&ring) == 1 && io_uring_wait_cqe(&ring, &completion) == 0);
    io_uring_cqe_seen(&ring, completion);
  }
  unpin();
}

// As fio has one.
int ring_of_its_own(void* buffer) {
  io_uring_params parameters{};
  const iovec whole{buffer, kLarge};
  const auto own = static_cast<int>(syscall(SYS_io_uring_setup, 4, &parameters));
  need(syscall(SYS_io_uring_register, own, IORING_REGISTER_BUFFERS, &whole, 1) == 0);
  return own;
}

int closed_late = -1;
[[gnu::destructor]] void close_late() { close(closed_late); }

void end_a_ring(const std::string& how) {
  char* const buffer = map_pages(kLarge);
  const int own = ring_of_its_own(buffer);
  if (how == "closed_late") closed_late = own;
  if (how == "replaced") need(dup2(open("/dev/null", O_RDONLY), own) == own);
  if (how == "closed" || how == "closed_before_exit") close(own);
  if (how == "closed" || how == "replaced") munmap(buffer, kLarge);
  if (how == "closed_before_exit") _exit(0);
  if (how == "exec") execl("/proc/self/exe", "again", "transfers", "1", nullptr);
  if (how == "killed") raise(SIGKILL);
}

// Each ring has a descriptor of its own. Together their buffers would come near the limit.
void close_many_rings() {
  const rlimit limit{16 * kLarge, 16 * kLarge};
  need(setrlimit(RLIMIT_MEMLOCK, &limit) == 0);
  for (int round = 0; round < 14; ++round) {
    const int own = ring_of_its_own(map_pages(kLarge));
    need(dup2(STDIN_FILENO, own) == own);
  }
}

void unmap_locked_pages() {
  for (int round = 0; round < 20; ++round) {
    char* const buffer = map_pages(kLarge);
    need(mlock(buffer, kLarge) == 0);
    pin(buffer);
    munmap(buffer, kLarge);
    unpin();
  }
  need(kibibytes_of("VmLck:") == 0);
}

// The hole of one buffer must still be there after the unmap of another.
void fill_holes_again() {
  for (int round = 0; round < 20; ++round) {
    char* const hole = map_pages(kLarge);
    char* const buffer = map_pages(kLarge);
    pin(buffer);
    munmap(hole, kLarge);
    munmap(buffer, kLarge);
    need(mmap(hole, kLarge, PROT_READ | PROT_WRITE,
              MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0) == hole);
    std::memset(hole, 1, kLarge);
    unpin();
  }
}

void stay_within_an_address_space_limit() {
  pin(map_pages(kLarge));
  unpin();
  const size_t bytes = (kibibytes_of("VmSize:") << 10) + (32 << 20);
  const rlimit limit{bytes, bytes};
  need(setrlimit(RLIMIT_AS, &limit) == 0);
  for (int round = 0; round < 100; ++round) {
    char* const buffer = map_pages(4 * kLarge);
    pin(buffer, 4 * kLarge);
    munmap(buffer, 4 * kLarge);
    unpin();
  }
  map_pages(16 << 20);
}

}  // namespace

int main(int argc, char** argv) {
  need(argc > 1 && io_uring_queue_init(4, &ring, 0) == 0);
  const std::string how = argv[1];
  if (how == "transfers") {
    transfers(std::strtol(argv[2], nullptr, 10));
  } else if (how == "many_rings") {
    close_many_rings();
  } else if (how == "locked") {
    unmap_locked_pages();
  } else if (how == "holes") {
    fill_holes_again();
  } else if (how == "address_space") {
    stay_within_an_address_space_limit();
  } else {
    end_a_ring(how);
  }
}
