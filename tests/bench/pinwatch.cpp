#include <pinwatch/pinwatch.h>

#include "tests/bench/workloads/cliffs.h"
#include "tests/bench/workloads/engines.h"
#include "tests/bench/workloads/workloads.h"

namespace pinwatch::bench {
namespace {

class Pinwatch {
 public:
  using Lease = pinwatch_lease;
  static constexpr bool kGivesHandles = false;

  explicit Pinwatch(size_t max_pinned_bytes = SIZE_MAX, uint32_t idle_ms = UINT32_MAX) {
    const pinwatch_backend backend{sizeof(backend),
                                   nullptr,
                                   [](void*, pinwatch_region* region) {
                                     Device::add(region->address, region->length);
                                     return 0;
                                   },
                                   [](void*, const pinwatch_region* region) {
                                     Device::remove(region->address, region->length);
                                     return 0;
                                   },
                                   nullptr,
                                   nullptr,
                                   0};
    pinwatch_cache_options options{};
    options.size = sizeof(options);
    options.max_regions = SIZE_MAX;
    options.max_pinned_bytes = max_pinned_bytes;
    options.idle_ms = idle_ms;  // as a rule never, since a contestant waits for its turn
    if (pinwatch_cache_open(&backend, &options, &cache_) != 0) std::abort();
  }
  ~Pinwatch() { pinwatch_cache_close(cache_); }
  Pinwatch(const Pinwatch&) = delete;
  Pinwatch& operator=(const Pinwatch&) = delete;

  void acquire(void* address, size_t bytes, Lease& lease) {
    if (pinwatch_acquire(cache_, address, bytes, PINWATCH_LOCAL_WRITE, &lease) != 0) std::abort();
  }
  static void release(Lease& lease) { pinwatch_release(&lease); }
  void invalidate(void* address, size_t bytes) { pinwatch_invalidate(cache_, address, bytes); }

 private:
  pinwatch_cache* cache_ = nullptr;
};

void limit_locked_memory(size_t bytes) {
  const rlimit limit{bytes, bytes};
  if (setrlimit(RLIMIT_MEMLOCK, &limit) != 0) cannot_run("RLIMIT_MEMLOCK is too low");
}

// Two caches share the pin budget, and each miss of one makes the other deregister, which takes
// `delay`. The figure is the time of such a miss.
void miss_beside_another_cache(State& state, sys::Nanos delay) {
  constexpr size_t kBudget = 192;  // pages
  constexpr size_t kMisses = 16;
  static std::atomic<sys::Nanos> current_delay;
  limit_locked_memory(kBudget * kPage / 3 * 4);
  const Pages pages(kBudget + kMisses);
  std::array<pinwatch_cache*, 2> caches{};
  for (pinwatch_cache*& cache : caches) {
    pinwatch_backend backend{};
    backend.size = sizeof(backend);
    backend.context = &cache == caches.data() ? &current_delay : nullptr;
    backend.register_range = [](void*, pinwatch_region*) { return 0; };
    backend.deregister = [](void* is_slow, const pinwatch_region*) {
      if (is_slow != nullptr && current_delay != 0) sys::sleep_for(current_delay);
      return 0;
    };
    if (pinwatch_cache_open(&backend, nullptr, &cache) != 0) std::abort();
  }
  const auto miss = [&](pinwatch_cache* cache, size_t page) {
    pinwatch_lease lease;
    if (pinwatch_acquire(cache, pages.at(page), kPage, 0, &lease) != 0) std::abort();
    pinwatch_release(&lease);
  };
  for (size_t page = 0; page < kBudget; ++page) miss(caches[0], page);
  current_delay = delay;
  const sys::Nanos began = sys::now();
  for ([[maybe_unused]] auto once : state) {
    for (size_t page = kBudget; page < kBudget + kMisses; ++page) miss(caches[1], page);
  }
  state.counters["figure"] = static_cast<double>(sys::now() - began) / kMisses;
  current_delay = 0;
  for (pinwatch_cache* cache : caches) pinwatch_cache_close(cache);
}

// A window of leases over 512 pages keeps the cache above its pin budget of 384. One message in 20
// also uses a buffer that is not cached.
void window_over_the_limit(State& state, size_t depth) {
  constexpr size_t kBuffers = 512;
  static const Pages pages(2 * kBuffers);
  limit_locked_memory(kBuffers * kPage);
  static Pinwatch cache(0);
  static std::vector<pinwatch_lease> window(depth);
  static size_t step = 0;
  const auto message = [&] {
    pinwatch_lease& lease = window[step % depth];
    Pinwatch::release(lease);
    cache.acquire(pages.at(step % kBuffers), kPage, lease);
    if (++step % 20 == 0) use(cache, pages.at(kBuffers + step / 20 % kBuffers), kPage);
  };
  while (step < 2 * depth) message();
  for ([[maybe_unused]] auto round : state) message();
}

// The figure is the time to open the process's first cache and to make its first miss.
void first_cache(State& state) {
  const auto address_space = [] {
    size_t pages = 0;
    std::ifstream("/proc/self/statm") >> pages;
    return static_cast<double>(pages * kPage);
  };
  const Pages pages(1);
  const double before = address_space();
  const sys::Nanos began = sys::now();
  Pinwatch cache;
  const sys::Nanos opened = sys::now();
  for ([[maybe_unused]] auto once : state) use(cache, pages.at(), kPage);
  state.counters["figure"] = static_cast<double>(sys::now() - began);
  state.counters["opening"] = static_cast<double>(opened - began);
  state.counters["bytes"] = address_space() - before;
}

}  // namespace
}  // namespace pinwatch::bench

extern "C" [[gnu::visibility("default")]] int run(int argc, char** argv) {
  using namespace pinwatch::bench;  // NOLINT(google-build-using-namespace)
  add("beside_a_quick_backend", miss_beside_another_cache, 0)->Iterations(1);
  add("beside_a_slow_backend", miss_beside_another_cache, 10 * pinwatch::sys::kMillisecond)
      ->Iterations(1);
  add("over_the_limit_4096", window_over_the_limit, size_t{4096});
  add("over_the_limit_65536", window_over_the_limit, size_t{65536});
  Engines::add_all();
  Cliffs<Pinwatch>::add_all();
  add("first_cache", first_cache)->Iterations(1);
  return Workloads<Pinwatch>::run_all(argc, argv);
}
