// Misuses io_uring's fixed buffers in each way that the sanitizer knows, and uses them rightly in
// ways that look alike. With an argument, it runs only the function of that name.
#include <liburing.h>
#include <sys/resource.h>
#include <sys/shm.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <map>
#include <string_view>
#include <thread>

#include "base/linux/linux_abi.h"
#include "tests/sanitizer/common.h"

namespace {

// A ring with one fixed buffer, and a pipe to read from.
class Ring {
 public:
  Ring(void* buffer, size_t bytes, unsigned flags = 0) {
    const iovec whole{buffer, bytes};
    need(io_uring_queue_init(4, &ring_, flags) == 0 && pipe(pipe_.data()) == 0);
    need(io_uring_register_buffers(&ring_, &whole, 1) == 0);
  }
  Ring(const Ring&) = delete;
  Ring& operator=(const Ring&) = delete;
  ~Ring() {
    io_uring_queue_exit(&ring_);
    close(pipe_[0]);
    close(pipe_[1]);
  }

  void start_read(uintptr_t to, uint64_t id = 1, uint8_t flags = 0) {
    io_uring_sqe* entry = io_uring_get_sqe(&ring_);
    io_uring_prep_read_fixed(entry, pipe_[0], nullptr, 4, 0, 0);
    entry->addr = to;
    entry->user_data = id;
    entry->flags = flags;
    if ((flags & IOSQE_IO_LINK) != 0) io_uring_prep_nop(io_uring_get_sqe(&ring_));
    need(io_uring_submit(&ring_) > 0);
  }
  void feed() { need(write(pipe_[1], "data", 4) == 4); }
  int wait() {
    io_uring_cqe* completion = nullptr;
    need(io_uring_wait_cqe(&ring_, &completion) == 0);
    const int result = completion->res;
    io_uring_cqe_seen(&ring_, completion);
    return result;
  }
  void read(uintptr_t to) {
    feed();
    start_read(to);
    need(wait() == 4);
  }
  void cancel(uint64_t id) {
    io_uring_sqe* entry = io_uring_get_sqe(&ring_);
    io_uring_prep_cancel64(entry, id, 0);
    entry->user_data = 0;
    need(io_uring_submit_and_wait(&ring_, 2) == 1);
  }
  io_uring* get() { return &ring_; }

 private:
  io_uring ring_{};
  std::array<int, 2> pipe_{};
};

uintptr_t at(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

template <class Release>
void while_reading(char* buffer, size_t bytes, Release release, unsigned flags = 0) {
  Ring ring(buffer, bytes, flags);
  ring.start_read(at(buffer) + bytes - 8, UINT64_MAX);
  release(buffer);
  ring.cancel(UINT64_MAX);
}

void released_in_flight() {
  while_reading(allocate(kSmall), kSmall, [](char* buffer) {
    free(buffer);  // error: freed while an io_uring read of 4 B
  });
  while_reading(
      allocate(kLarge), kLarge,
      [](char* buffer) {
        free(buffer);  // error: freed while
      },
      IORING_SETUP_SQE128 | IORING_SETUP_CQE32);
  while_reading(new char[kSmall], kSmall, [](const char* buffer) {
    delete[] buffer;  // error: while an io_uring read
  });
  while_reading(allocate(kSmall), kSmall, [](char* buffer) {
    buffer = static_cast<char*>(realloc(buffer, kLarge));  // error: reallocated while
    free(buffer);
  });
  while_reading(map_pages(kLarge), kLarge, [](char* buffer) {
    munmap(buffer, kLarge / 2);
    munmap(buffer + kLarge / 2, kLarge / 2);  // error: unmapped while
  });
  while_reading(map_pages(kLarge), kLarge, [](char* buffer) {
    madvise(buffer, kLarge, MADV_COLD);
    madvise(buffer, kLarge, MADV_DONTNEED);  // error: discarded while
  });
  while_reading(map_pages(kLarge), kLarge, [](char* buffer) {
    mremap(buffer, kLarge, kLarge / 2, 0);  // error: unmapped while
  });
  while_reading(map_pages(kLarge), kLarge, [](char* buffer) {
    mremap(buffer, kLarge, 2 * kLarge, MREMAP_MAYMOVE);  // error: moved while
  });
  while_reading(map_pages(kLarge), kLarge, [](char* buffer) {
    constexpr int kOnTop = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
    const void* pages = mmap(buffer, kLarge, PROT_READ, kOnTop, -1, 0);  // error: replaced while
    need(pages == buffer);
  });
  const int segment = shmget(IPC_PRIVATE, kLarge, 0600);
  char* attached = static_cast<char*>(shmat(segment, nullptr, 0));
  shmctl(segment, IPC_RMID, nullptr);
  while_reading(attached, kLarge, [](char* buffer) {
    shmdt(buffer);  // error: unmapped while
  });
}

void written_after_free() {
  char* block = allocate(kSmall);
  const uintptr_t small = at(block);
  {
    Ring ring(block, kSmall);
    free(block);  // error: written after it was freed: 4 bytes changed from offset 100 of
    char* next = allocate(kSmall);
    ring.read(small + 100);
    need(next[100] == 0);
    free(next);
  }
  // The key covers only a part, and is still alive at exit.
  block = allocate(kSmall);
  const uintptr_t part = at(block) + 4096;
  auto* leaked = new Ring(block + 4096, 64);
  block = static_cast<char*>(realloc(block, kSmall - 1));  // error: changed from offset 4100 of
  leaked->read(part + 4);
  free(block);
}

// pinwatch does not follow a request that has no completion, so this one is like a peer's write.
void written_after_unmap() {
  char* block = allocate(kLarge);
  const uintptr_t address = at(block);
  Ring ring(block, kLarge);
  ring.start_read(address + 5000, 1, IOSQE_CQE_SKIP_SUCCESS | IOSQE_IO_LINK);
  free(block);  // error: written after it was freed: 4 bytes changed from offset 5000 of
  block = allocate(kLarge);
  need(at(block) == address);  // as without pinwatch
  ring.feed();
  ring.wait();
  need(block[5000] == 0);
}

void stale_buffer() {
  char* first = map_pages(kLarge);
  Ring ring(first, kLarge);
  madvise(first, kLarge, MADV_DONTNEED);  // error: used fixed buffer 0 after .* discarded
  ring.read(at(first));
  need(first[0] == 0);
}

void unregistered_and_freed() {
  char* block = allocate(kSmall);
  Ring ring(block, kSmall);
  ring.start_read(at(block));
  need(io_uring_unregister_buffers(ring.get()) == 0);
  free(block);  // error: freed while an io_uring read
  ring.cancel(1);
}

void sent_after_free() {
  char* block = allocate(kSmall);
  Ring ring(block, kSmall);
  io_uring_prep_write_fixed(io_uring_get_sqe(ring.get()), -1, block, 8, 0, 0);
  free(block);  // error: used fixed buffer 0 after its memory was freed
  need(io_uring_submit_and_wait(ring.get(), 1) == 1);
}

// It caches by address and never evicts, and most of the memlock limit is taken. Alone it pins one
// block.
void lazy_cache_near_the_limit() {
  constexpr size_t kLimit = 2 << 20;
  const rlimit limit{kLimit, kLimit};
  need(setrlimit(RLIMIT_MEMLOCK, &limit) == 0 && (geteuid() != 0 || setuid(65533) == 0));
  const Ring most(map_pages(kLimit / 8 * 7), kLimit / 8 * 7);
  std::map<char*, Ring> cache;
  for (int round = 0; round < 100; ++round) {
    char* block = allocate(4 * kSmall);
    cache.try_emplace(block, block, 4 * kSmall);
    free(block);
  }
}

void correct() {
  for (const size_t bytes : {kSmall, kLarge}) {
    char* buffer = allocate(bytes);
    char* neighbour = allocate(16);
    Ring ring(buffer, bytes);
    for (int round = 0; round < 100; ++round) ring.read(at(buffer));  // round the queue many times
    ring.start_read(at(buffer), 7);
    free(neighbour);
    ring.cancel(7);
    ring.wait(), ring.wait();
    ring.feed();
    ring.start_read(at(buffer), 8, IOSQE_CQE_SKIP_SUCCESS);
    need(std::memcmp(buffer, "data", 4) == 0);
    buffer = static_cast<char*>(realloc(buffer, bytes + 1));
    need(std::memcmp(buffer, "data", 4) == 0);
    free(buffer);  // before it is unregistered, as a lazy cache does
  }
  // The kernel keeps a buffer until its requests have completed.
  char* kept = allocate(kSmall);
  Ring ring(kept, kSmall);
  ring.start_read(at(kept));
  need(io_uring_unregister_buffers(ring.get()) == 0);
  ring.feed();
  need(ring.wait() == 4);
  free(kept);
  // The pattern must not show through another mapping.
  char* shared = map_pages(kLarge, MAP_SHARED);
  char* alias = static_cast<char*>(mremap(shared, 0, kLarge, MREMAP_MAYMOVE));
  const Ring other(shared, kLarge);
  munmap(shared, kLarge);
  need(alias[0] == 0);
}

void correct_in_threads() {
  std::array<std::jthread, 4> threads;
  for (std::jthread& thread : threads) {
    thread = std::jthread([] {
      for (size_t round = 0; round < 100; ++round) {
        const size_t bytes = round % 2 == 0 ? kSmall : kLarge;
        char* buffer = allocate(bytes);
        Ring ring(buffer, bytes);
        ring.read(at(buffer) + round);
        free(buffer);
      }
    });
  }
}

// With a small quarantine, the block has left it when the program is killed.
void written_and_pushed_out() {
  for (int round = 0; round < 40; ++round) {
    char* block = allocate(kSmall);
    const uintptr_t address = at(block);
    auto* ring = new Ring(block, kSmall);
    free(block);  // the pushed out line
    if (round == 0) ring->read(address);
  }
  _exit(0);
}

}  // namespace

int main(int argc, char** argv) {
  fix_the_threshold();
  const std::string_view only = argc > 1 ? argv[1] : "";
  if (only == "written_and_pushed_out") written_and_pushed_out();
  if (only.empty() || only == "correct") correct(), correct_in_threads();
  if (only.empty()) {
    released_in_flight(), stale_buffer(), written_after_free(), written_after_unmap();
  }
  if (only.empty()) unregistered_and_freed(), sent_after_free();
  if (only == "lazy_cache_near_the_limit") lazy_cache_near_the_limit();
  std::puts("finished");
}
