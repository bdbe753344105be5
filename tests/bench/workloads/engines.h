// What only pinwatch does: hits on several domains, and very large buffers.
#pragma once

#include <liburing.h>
#include <pinwatch/pinwatch.h>
#include <poll.h>

#include "tests/bench/contest.h"

namespace pinwatch::bench {

class Engines {
 public:
  static void add_all() {
    add("keys_of_1_domain", keys_of<1>);
    add("keys_of_8_domains", keys_of<8>);
    add("pin_resident_1", pin, 1, true)->Iterations(1);
    add("pin_resident_2", pin, 2, true)->Iterations(1);
    add("pin_fresh_1", pin, 1, false)->Iterations(1);
    add("pin_fresh_2", pin, 2, false)->Iterations(1);
    add("hit_beside_a_busy_core", hit_beside, false)->Iterations(1);
    add("hit_beside_pinning", hit_beside, true)->Iterations(1);
  }

 private:
  // Over a ring, with real pinning, or over domains that pin nothing.
  class Cache : Immovable {
   public:
    Cache(uint64_t threads, size_t domains) {
      pinwatch_cache_options options{};
      options.size = sizeof(options);
      options.max_pinned_bytes = SIZE_MAX;
      options.idle_ms = UINT32_MAX;
      const pinwatch_chunk_options chunks{sizeof(chunks), pool_bytes() / 16, threads};
      if (pinwatch_cache_open_empty(&options, &chunks, &cache_) != 0) std::abort();
      pinwatch_backend backend{};
      backend.size = sizeof(backend);
      backend.register_range = [](void*, pinwatch_region*) { return ++Device::registrations, 0; };
      backend.deregister = [](void*, const pinwatch_region*) { return 0; };
      for (size_t domain = 0; domain < domains; ++domain) pinwatch_add_domain(cache_, &backend);
      has_ring_ = domains == 0;
      if (has_ring_ && (io_uring_queue_init(1, &ring_, 0) != 0 ||
                        pinwatch_add_domain_io_uring(cache_, ring_.ring_fd) != 0)) {
        cannot_run("the kernel refuses io_uring");
      }
    }
    ~Cache() {
      pinwatch_cache_close(cache_);
      if (has_ring_) io_uring_queue_exit(&ring_);
    }

    [[nodiscard]] pinwatch_cache* get() const { return cache_; }

    [[gnu::always_inline]] void acquire(void* address, size_t bytes, uint64_t domains,
                                        pinwatch_multi_lease& lease) const {
      if (pinwatch_acquire_multi(cache_, address, bytes, PINWATCH_LOCAL_WRITE, domains, nullptr,
                                 &lease) != 0) {
        cannot_run("RLIMIT_MEMLOCK is too low");
      }
    }

    [[gnu::always_inline]] void use(void* address, size_t bytes) const {
      pinwatch_multi_lease lease;
      acquire(address, bytes, 1, lease);
      pinwatch_release(&lease.lease);
    }

   private:
    pinwatch_cache* cache_ = nullptr;
    io_uring ring_{};
    bool has_ring_ = false;
  };

  // A sixteenth of 4 GiB is the default chunk.
  static size_t pool_bytes() {
    return std::getenv("BENCH_BRIEFLY") != nullptr ? 64 * kMiB : 4 * kGiB;
  }

  static const Pages& pool(bool is_resident) {
    if (static_cast<size_t>(sysconf(_SC_PHYS_PAGES)) * kPage < 3 * pool_bytes()) {
      cannot_run("the machine has too little memory");
    }
    static const Pages pages(pool_bytes() / kPage,
                             test::kAnonymous | (is_resident ? MAP_POPULATE : 0));
    return pages;
  }

  // The caller reads each domain's lkey.
  template <size_t kDomains>
  static void keys_of(State& state) {
    const Pages pages(1);
    const Cache cache(1, kDomains);
    char* const buffer = pages.at();
    const auto round = [&] {
      pinwatch_multi_lease lease;
      cache.acquire(buffer, kPage, (1U << kDomains) - 1, lease);
      uint32_t sum = 0;
#pragma GCC unroll 8
      for (size_t domain = 0; domain < kDomains; ++domain) sum += lease.first.keys[domain].lkey;
      benchmark::DoNotOptimize(sum);
      pinwatch_release(&lease.lease);
    };
    round();
    time_hits(state, round);
  }

  static void pin(State& state, int threads, bool is_resident) {
    const Pages& pages = pool(is_resident);
    {
      const Cache cache(static_cast<uint64_t>(threads), 0);
      for ([[maybe_unused]] auto once : state) cache.use(pages.at(), pages.bytes());
    }
    if (!is_resident) madvise(pages.at(), pages.bytes(), MADV_DONTNEED);
  }

  // The figure is the mean time of the hits on one core, for as long as the other core registers
  // the pool in the same cache, or only spins.
  static void hit_beside(State& state, bool pins) {
    constexpr int kBatch = 100000;
    const Pages own(1);
    const OnCore on_the_second(1);
    const Cache cache(1, 0);
    const Pages& pages = pins ? pool(true) : own;
    cache.use(own.at(), kPage);
    const std::jthread busy([&](const std::stop_token& stop) {
      while (!pins && !stop.stop_requested()) sys::relax();
    });
    const OnCore on_the_first(0);
    pollfd completion{pinwatch_completion_fd(cache.get()), POLLIN, 0};
    if (pins && pinwatch_start_acquire(cache.get(), pages.at(), pages.bytes(), PINWATCH_LOCAL_WRITE,
                                       1, nullptr, 0) != 0) {
      std::abort();
    }
    int batches = 0;
    const sys::Nanos began = sys::now();
    for ([[maybe_unused]] auto once : state) {
      do {
        for (int hit = 0; hit < kBatch; ++hit) cache.use(own.at(), kPage);
      } while (++batches, pins ? poll(&completion, 1, 0) == 0 : batches < 100);
    }
    state.counters["figure"] = static_cast<double>(sys::now() - began) / batches / kBatch;
    pinwatch_completion done{};
    if (pinwatch_read_completions(cache.get(), &done, 1) == 1 && done.status != 0) {
      cannot_run("RLIMIT_MEMLOCK is too low");
    }
    pinwatch_release(&done.lease.lease);
  }
};

}  // namespace pinwatch::bench
