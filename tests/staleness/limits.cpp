// The rows of the table of limits in docs/guarantees.md that no other cell plays. Only the kernel
// module can pass them.
#include "tests/staleness/limits.h"

#include <linux/userfaultfd.h>

#include <csignal>

#include "base/linux/userfaultfd.h"
#include "tests/support/process.h"

namespace pinwatch::test {
namespace {

using selftest::CannotRun;
using selftest::kBufferBytes;
using selftest::Scene;

constexpr int kRounds = 300;

char* raw_map(void* address, int flags = 0) {
  const long pages =
      sys::call(SYS_mmap, address, kBufferBytes, kReadWrite, kAnonymous | flags, -1, 0);
  must(pages > 0, "raw mmap");
  return pointer_to<char>(static_cast<uintptr_t>(pages));
}

// The kernel gives each thread the address that another has just unmapped.
void reuse_beside_raw_unmaps(const Scene& scene) {
  const auto work = [&] {
    for (int round = 0; round < kRounds; ++round) {
      char* const buffer = raw_map(nullptr);
      scene.check(buffer);
      raw_munmap(buffer, kBufferBytes);
    }
  };
  const std::array threads{std::jthread(work), std::jthread(work), std::jthread(work)};
}

// Whichever comes first, the acquire after both must be right.
void acquire_beside_raw_discards(const Scene& scene) {
  char* const buffer = raw_map(nullptr);
  for (int round = 0; round < kRounds; ++round) {
    std::atomic<bool> ready{false};
    std::jthread discards([&] {
      ready = true;
      spin_for(sys::kMicrosecond * 10 * (round % 30));
      sys::call(SYS_madvise, buffer, kBufferBytes, MADV_DONTNEED);
    });
    if (round % 2 == 0) sys::call(SYS_madvise, buffer, kBufferBytes, MADV_DONTNEED);
    while (!ready) sys::relax();
    for (int acquire = 0; acquire < 1 + round % 3; ++acquire) scene.acquire(buffer);
    discards.join();
    scene.check(buffer);
  }
}

// The child outlives the parent's next write.
void raw_clone(const Scene& scene) {
  char* const buffer = raw_map(nullptr);
  scene.use(buffer);
  if (sys::call(SYS_clone, SIGCHLD, 0, 0, 0, 0) == 0) {
    sys::call(SYS_prctl, PR_SET_PDEATHSIG, SIGKILL);
    sys::sleep_for(10 * sys::kSecond);
    _exit(0);
  }
  scene.use_again(buffer);
}

void own_userfaultfd(const Scene& scene) {
  char* const buffer = raw_map(nullptr);
  const int own = sys::status(SYS_userfaultfd, O_CLOEXEC);
  uffdio_api version{.api = UFFD_API, .features = 0, .ioctls = 0};
  if (ioctl(own, UFFDIO_API, &version) != 0 ||
      userfaultfd::add(own, Range::clamped(address_of(buffer), kBufferBytes)) != 0) {
    throw CannotRun("no userfaultfd");
  }
  scene.use(buffer);
  sys::call(SYS_madvise, buffer, kBufferBytes, MADV_DONTNEED);
  scene.use_again(buffer);
}

}  // namespace

void add_limit_cells(std::vector<selftest::Cell>& cells) {
  cells.insert(cells.end(), {{"reuse_beside_raw_unmaps", reuse_beside_raw_unmaps},
                             {"acquire_beside_raw_discards", acquire_beside_raw_discards},
                             {.name = "raw_clone", .play = raw_clone, .loses_pages = false},
                             {"own_userfaultfd", own_userfaultfd}});
}

}  // namespace pinwatch::test
