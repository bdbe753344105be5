// Threads that allocate, acquire, check, release and free at once, on real pinned memory.
//
//   soak LENGTH [SEED]     The length is in seconds, or with an M in millions of acquires.
//
// With SOAK_BESIDE_COMPACTION, which is for a guest, one more thread forks and compacts memory.
//
// A second cache has two rings as its domains. Its buffers are registered in chunks, in the
// background, and are often freed before that has ended.
//
// Every acquire is checked. Either bytes are sent through it and compared, or it gave the very
// registration that has already passed that check while the buffer has been held.
#include <malloc.h>

#include <cstdio>
#include <deque>
#include <random>
#include <span>

#include "tests/races/background_user.h"
#include "tests/support/pinned_cache.h"
#include "tests/support/process.h"

namespace pinwatch::test {
namespace {

[[noreturn]] void fail(const char* what) {
  std::printf("FAILED: %s\n", what);
  std::fflush(nullptr);
  std::abort();
}

struct Shared {
  explicit Shared(const pinwatch_cache_options& options) : cache(options) {}

  PinnedCache cache;
  std::mutex ring;
  std::mutex mailbox_lock;
  std::deque<pinwatch_lease> mailbox;  // leases for another thread to release
  std::atomic<bool> stop{false};
  std::atomic<uint64_t> acquires{0};
  std::atomic<uint64_t> transfers{0};
  std::atomic<uint64_t> compactions{0};
  // Raw unmaps race only with the module, or where every hit probes. Elsewhere that is a listed
  // limit.
  const bool has_module = (pinwatch_features() & PINWATCH_HAS_MODULE) != 0;
  const bool raw_is_safe = has_module || (pinwatch_features() & PINWATCH_ALWAYS_PROBES) != 0;
};

class Worker {
 public:
  Worker(Shared& shared, uint64_t seed) : shared_(shared), random_(seed) {}

  ~Worker() {
    for (const std::span<char> buffer : kept_) std::free(buffer.data());
  }
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;

  void round() {
    const size_t bytes = size_t{64} << below(13);
    const size_t way = below(11);
    if (way >= 8) {
      use_a_kept_buffer();
    } else if (way < 4) {
      auto* block = static_cast<char*>(std::malloc(bytes));
      exercise(block, bytes);
      if (way == 0) block = static_cast<char*>(std::realloc(block, 2 * bytes));
      if (way == 0) exercise(block, 2 * bytes);
      std::free(block);
      if (below(64) == 0) malloc_trim(0);
    } else {
      char* buffer = map(nullptr, bytes);
      exercise(buffer, bytes);
      const bool is_raw = shared_.has_module && below(2) == 0;
      if (way == 4 && is_raw) sys::call(SYS_madvise, buffer, bytes, MADV_DONTNEED);
      if (way == 4 && !is_raw) madvise(buffer, bytes, MADV_DONTNEED);
      if (way == 5) map(buffer, bytes, kAnonymous | MAP_FIXED);
      if (way < 6) exercise(buffer, bytes);
      if (way == 7 && shared_.raw_is_safe) return raw_munmap(buffer, bytes);
      munmap(buffer, bytes);
    }
    if (below(256) == 0 && pinwatch_fence(shared_.cache) != 0) fail("pinwatch_fence");
  }

  void on_own_stack() {
    std::array<char, 64 * kKiB> local{};
    exercise(local.data(), local.size() / 2);
  }

 private:
  size_t below(size_t limit) { return random_() % limit; }

  // These stay for a while, so that other blocks are freed below them, and they above others.
  void use_a_kept_buffer() {
    std::span<char>& buffer = kept_.at(below(kept_.size()));
    if (buffer.empty() || below(3) == 0) {
      std::free(buffer.data());
      const size_t bytes = 64 + below(48 * kKiB);
      buffer = {static_cast<char*>(std::malloc(bytes)), bytes};
    }
    exercise(buffer.data(), buffer.size());
  }

  pinwatch_lease acquire(char* buffer, size_t bytes) {
    pinwatch_lease lease;
    if (pinwatch_acquire(shared_.cache, buffer, bytes, below(2) != 0 ? PINWATCH_LOCAL_WRITE : 0,
                         &lease) != 0) {
      fail("pinwatch_acquire");
    }
    return lease;
  }

  void check(char* buffer, size_t bytes, const pinwatch_lease& lease) {
    const std::lock_guard guard(shared_.ring);
    if (!arrives(shared_.cache.ring(), buffer, bytes, lease.region->lkey)) fail("a stale hit");
    ++shared_.transfers;
  }

  void exercise(char* buffer, size_t bytes) {
    // A part first, so that the whole merges with it.
    const size_t skipped = below(bytes - 8);
    pinwatch_lease part = acquire(buffer + skipped, bytes - skipped);
    check(buffer + skipped, bytes - skipped, part);
    pinwatch_release(&part);

    pinwatch_lease checked = acquire(buffer, bytes);
    check(buffer, bytes, checked);
    const size_t hits = checked.region->kind == PINWATCH_KIND_PINNED ? below(400) : 0;
    std::vector<pinwatch_lease> held;
    const bool hoards = below(32) == 0;  // so that its ring of slots grows, and shrinks again
    size_t done = 0;
    for (size_t strangers = 0; done < hits && strangers < 4; ++done) {
      pinwatch_lease lease = acquire(buffer, bytes);
      if (lease.region != checked.region) {
        check(buffer, bytes, lease);
        ++strangers;
      }
      if (hoards) held.push_back(std::exchange(lease, {}));
      pinwatch_release(&lease);
    }
    for (pinwatch_lease& lease : held) pinwatch_release(&lease);
    shared_.acquires += done + 2;
    if (below(8) == 0) exchange_by_mail(checked);
    pinwatch_release(&checked);
  }

  // So the lease outlives its memory, and often its thread.
  void exchange_by_mail(pinwatch_lease& lease) {
    const std::lock_guard guard(shared_.mailbox_lock);
    shared_.mailbox.push_back(std::exchange(lease, {}));
    if (shared_.mailbox.size() < 4) return;
    lease = shared_.mailbox.front();
    shared_.mailbox.pop_front();
  }

  Shared& shared_;
  std::mt19937_64 random_;
  std::array<std::span<char>, 6> kept_{};
};

void short_lived_threads(Shared& shared, uint64_t seed) {
  while (!shared.stop) {
    std::thread([&] {
      Worker worker(shared, seed++);
      worker.on_own_stack();
      for (int round = 0; round < 4; ++round) worker.round();
    }).join();
  }
}

void fork_and_compact(Shared& shared) {
  for (; !shared.stop; ++shared.compactions) {
    const pid_t child = fork();
    if (child == 0) sys::sleep_for(20 * sys::kMillisecond), _exit(0);
    if (!(std::ofstream("/proc/sys/vm/compact_memory") << 1 << std::flush)) fail("compaction");
    if (waitpid(child, nullptr, 0) != child) fail("fork");
  }
}

int soak(long seconds, uint64_t acquires, uint64_t seed) {
  // So that glibc gives pages back often, and in each of its ways.
  mallopt(M_MMAP_THRESHOLD, 200 * kKiB);
  mallopt(M_TRIM_THRESHOLD, 16 * kKiB);
  mallopt(M_TOP_PAD, 0);
  auto options = default_options();
  options.max_regions = 48;
  options.max_pinned_bytes = 2 * kMiB;
  options.alignment = seed % 2 == 0 ? 4 * kPage : 0;
  Shared shared(options);
  std::vector<std::thread> threads;
  for (uint64_t index = 0; index < 3; ++index) {
    threads.emplace_back([&shared, own_seed = seed * 100 + index] {
      for (Worker worker(shared, own_seed); !shared.stop;) worker.round();
    });
  }
  BackgroundUsers background(options, shared.raw_is_safe, fail);
  for (uint64_t index = 0; index < 2; ++index) {
    threads.emplace_back([&, own_seed = seed * 100 + index] {
      for (std::mt19937_64 random(own_seed); !shared.stop;) background.round(random);
    });
  }
  threads.emplace_back(short_lived_threads, std::ref(shared), seed << 32);
  if (std::getenv("SOAK_BESIDE_COMPACTION") != nullptr) {
    threads.emplace_back(fork_and_compact, std::ref(shared));
  }
  for (long second = 0; second < seconds || shared.acquires < acquires; ++second) {
    alarm(60);
    const uint64_t before = shared.acquires;
    std::this_thread::sleep_for(std::chrono::seconds(1));
    if (!eventually([&] { return shared.acquires != before; })) fail("no progress");
  }
  shared.stop = true;
  for (std::thread& thread : threads) thread.join();
  for (pinwatch_lease& lease : shared.mailbox) pinwatch_release(&lease);
  if (pinwatch_flush(shared.cache) != 0) fail("pinwatch_flush");

  const pinwatch_stats stats = shared.cache.stats();
  std::printf(
      "seed %lu: %lu acquires, %lu transfers, %lu hits, %lu invalidations, %lu merges, %lu "
      "evictions, "
      "%lu uncached, features %d, peak %zu MiB\n",
      seed, shared.acquires.load(), shared.transfers.load(), stats.hits, stats.invalidations,
      stats.merges, stats.evictions, stats.uncached_registrations, pinwatch_features(),
      status_bytes("VmHWM:") / kMiB);
  background.conclude();
  if (shared.compactions != 0) {
    std::printf("%lu forks and compactions\n", shared.compactions.load());
  }
  if (stats.hits + stats.misses != shared.acquires) fail("the counters do not add up");
  if (stats.regions != 0 || stats.registrations != stats.deregistrations) {
    fail("a registration leaked");
  }
  if (stats.hits == 0 || stats.invalidations == 0) fail("nothing was tested");
  if (!shared.raw_is_safe && (pinwatch_features() & PINWATCH_ALWAYS_PROBES) != 0) {
    fail("probing came on without cause");
  }
  return 0;
}

}  // namespace
}  // namespace pinwatch::test

int main(int argc, char** argv) try {
  const long length = argc > 1 ? std::strtol(argv[1], nullptr, 10) : 0;
  if (length <= 0) pinwatch::test::fail("usage: soak LENGTH [SEED]");
  const bool counts = std::string_view(argv[1]).ends_with('M');
  if (std::getenv("SOAK_WITHOUT_MAPPING_QUERIES") != nullptr) {
    pinwatch::test::refuse_mapping_queries();
  }
  if (!pinwatch::test::has_io_uring() ||
      (pinwatch_features() & pinwatch::test::kBothSources) == 0) {
    std::puts("skipped: the kernel refuses io_uring, or this process has no source");
    return 77;
  }
  return pinwatch::test::soak(counts ? 0 : length,
                              counts ? static_cast<uint64_t>(length) * 1000000 : 0,
                              argc > 2 ? std::strtoull(argv[2], nullptr, 10) : 1);
} catch (const std::exception& error) {
  pinwatch::test::fail(error.what());
}
