// Makes a registration fail in the way that its argument names. The libibverbs is simulated, and
// pins real pages.
#include <fcntl.h>
#include <liburing.h>
#include <pinwatch/pinwatch.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <array>
#include <filesystem>
#include <string_view>

#include "base/range.h"
#include "tests/gpu/driver.h"
#include "tests/sanitizer/common.h"
#include "tests/support/pinning_verbs.h"

namespace {

namespace verbs = pinwatch::test::pinning_verbs;

constexpr size_t kMiB = 1 << 20;
constexpr int kRemote = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;

ibv_pd* domain = nullptr;

// io_uring counts locked memory for each user, so each run is a user of its own.
void lower_the_limit(size_t bytes) {
  const rlimit limit{bytes, bytes};
  const auto user = static_cast<uid_t>(70000 + getpid());
  need(setrlimit(RLIMIT_MEMLOCK, &limit) == 0 && setresuid(user, user, user) == 0);
  need(prctl(PR_SET_DUMPABLE, 1) == 0);
}

ibv_mr* fail(void* buffer, size_t bytes) {
  return ibv_reg_mr(domain, buffer, bytes, kRemote);  // the failing line
}

void hold_and_fail() {
  for (int index = 0; index < 3; ++index) {
    need(ibv_reg_mr(domain, map_pages(kMiB), kMiB, kRemote) != nullptr);  // the pool's line
  }
  need(ibv_reg_mr(domain, map_pages(kLarge), kLarge, kRemote) != nullptr);  // the small line
  need(fail(map_pages(2 * kMiB), 2 * kMiB) == nullptr);
}

// The file lies beside this program.
void* map_a_file(size_t bytes) {
  const int file = open(std::filesystem::canonical("/proc/self/exe").parent_path().c_str(),
                        O_TMPFILE | O_RDWR, 0600);
  need(ftruncate(file, static_cast<off_t>(bytes)) == 0);
  return mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
}

void fail_on_a_ring(std::string_view how) {
  io_uring ring{};
  need(io_uring_queue_init(1, &ring, 0) == 0);
  char* const pages = map_pages(8 * kMiB);
  std::array<iovec, 3> buffers{
      {{pages, 3 * kMiB}, {pages + 4 * kMiB, kMiB}, {pages + 6 * kMiB, 2 * kMiB}}};
  if (how == "ring_busy") need(io_uring_register_buffers(&ring, &buffers[1], 1) == 0);
  if (how == "ring_read_only") mprotect(buffers[1].iov_base, kMiB, PROT_READ);
  if (how.starts_with("ring_large")) buffers[0] = {map_pages(1025 * kMiB), 1025 * kMiB};
  if (how == "ring_large_unmapped") munmap(buffers[0].iov_base, kMiB);
  if (how == "ring_disk_file") buffers[0].iov_base = map_a_file(buffers[0].iov_len);
  const auto* const list = how == "ring_bad_list"
                               ? reinterpret_cast<iovec*>(8)
                               : buffers.data();  // NOLINT(performance-no-int-to-ptr)
  need(io_uring_register_buffers(&ring, list, buffers.size()) < 0);  // the ring's line
}

void fail_in_a_cache(bool is_unmapped) {
  pinwatch_cache* cache = nullptr;
  pinwatch_lease held{};
  pinwatch_lease lease{};
  char* const buffer = map_pages(3 * kMiB);
  need(pinwatch_cache_open_verbs(domain, nullptr, &cache) == 0);
  need(pinwatch_acquire(cache, map_pages(2 * kMiB), 2 * kMiB, 0, &held) == 0);  // the leasing line
  if (is_unmapped) munmap(buffer, kMiB);
  need(pinwatch_acquire(cache, buffer, 3 * kMiB, 0, &lease) != 0);  // the acquiring line
}

// It takes leases until one fails. A ring's own pages count against the limit too.
void fail_in_a_rings_cache(bool is_read_only, size_t bytes) {
  io_uring ring{};
  pinwatch_cache* cache = nullptr;
  need(io_uring_queue_init(1, &ring, 0) == 0 &&
       pinwatch_cache_open_io_uring(ring.ring_fd, nullptr, &cache) == 0);
  for (pinwatch_lease lease{};;) {
    char* const buffer = map_pages(bytes);
    if (is_read_only) mprotect(buffer, bytes, PROT_READ);
    if (pinwatch_acquire(cache, buffer, bytes, 0, &lease) != 0) return;
  }
}

// With no device to reach it, the fake driver's memory cannot be pinned, as without the module.
void fail_on_a_gpu() {
  namespace cuda = pinwatch::test::cuda;
  cuda::run("cuInit", 0);
  cuda::get("cuCtxCreate_v2", 0, 0);
  need(fail(pinwatch::pointer_to(cuda::get("cuMemAlloc_v2", 2 * kMiB)), 2 * kMiB) == nullptr);
}

}  // namespace

int main(int /*count*/, char** words) try {
  const std::string_view how = words[1];
  if (how.ends_with("limit")) lower_the_limit(4 * kMiB);
  if (how.starts_with("own")) {
    const size_t bytes = how == "own_large" ? 1025 * kMiB : kMiB;
    fail_in_a_rings_cache(how == "own_read_only", how == "own_table" ? 1 : bytes);
    return 0;
  }
  domain = verbs::open_domain();
  char* const pages = map_pages(kMiB);
  if (how == "limit") hold_and_fail();
  if (how == "unmapped") munmap(pages + kLarge, kLarge);
  if (how == "read_only" || how == "recovers") mprotect(pages, kMiB, PROT_READ);
  if (how == "no_access") mprotect(pages, kLarge, PROT_NONE);
  if (how == "keys") {
    verbs::limit_keys(4);
    hold_and_fail();
  }
  if (how == "unmapped" || how == "read_only" || how == "no_access" || how == "recovers") {
    need(fail(pages, kMiB) == nullptr);
  }
  if (how == "recovers") {
    mprotect(pages, kMiB, PROT_READ | PROT_WRITE);
    ibv_dereg_mr(fail(pages, kMiB));
  }
  if (how == "probes") {
    need(verbs::register_dmabuf(domain, 0, kMiB, 0, -1, kRemote) == nullptr);
    need(fail(nullptr, SIZE_MAX) == nullptr && fail(pages, 0) == nullptr);
  }
  if (how.starts_with("ring")) fail_on_a_ring(how);
  if (how.starts_with("cache")) fail_in_a_cache(how == "cache_unmapped");
  if (how == "gpu") fail_on_a_gpu();
} catch (const std::exception& error) {
  std::puts(error.what());
  return 3;
}
