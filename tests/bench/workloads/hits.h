// Hits with one lease at a time.
#pragma once

#include <array>
#include <memory>
#include <random>

#include "tests/bench/contest.h"

namespace pinwatch::bench {

template <class Cache>
class Hits {
 public:
  static void add_all() {
    add("hit", within, kPage);
    add("hit_in_1gib", within, kGiB);
    add("hit_among_1000", among, size_t{1000});
    add("hit_among_100000", among, size_t{100000});
    add("two_threads_one_region", two_threads<hit>, Share::kRegion)->Threads(2);
    add("two_threads_own_regions", two_threads<hit>, Share::kNothing)->Threads(2);
    add("hit_disturbed", disturbed);
    add("hit_after_a_raw_discard", after_a_raw_discard);
    // Two live registrations of one buffer need two keys, so each thread has its own buffer.
    add("handle", two_threads<hit_with_handle>, Share::kCache);
    add("two_threads_handle", two_threads<hit_with_handle>, Share::kCache)->Threads(2);
  }

 private:
  enum class Share : uint8_t { kNothing, kCache, kRegion };

  [[gnu::always_inline]] static void hit(Cache& cache, char* buffer) { use(cache, buffer, kPage); }

  // A cache that stands in for ibv_reg_mr has to give each caller a struct of its own.
  [[gnu::always_inline]] static void hit_with_handle(Cache& cache, char* buffer) {
    void* handle = Cache::kGivesHandles ? nullptr : std::malloc(64);
    use(cache, buffer, kPage);
    if (!Cache::kGivesHandles) std::free(handle);
  }

  static void within(State& state, size_t bytes) {
    const Pages pages(bytes / kPage, test::kAnonymous | MAP_NORESERVE);
    Cache cache;
    char* const buffer = pages.at();
    use(cache, buffer, bytes);
    time_hits(state, [&] { use(cache, buffer, bytes); });
  }

  static void among(State& state, size_t count) {
    // Built once: the library calls a benchmark several times to size its run.
    static Cache cache;
    static const Regions regions(cache, count);
    constexpr size_t kDraws = size_t{1} << 20;
    static std::array<char*, kDraws> order;
    static size_t drawn = 0;
    if (order[0] == nullptr) {
      std::mt19937 random(1);
      for (char*& buffer : order) buffer = regions.at(random() % count);
    }
    size_t next = drawn;
    time_hits(state, [&] { hit(cache, order[next++ % kDraws]); });
    drawn = next;
  }

  template <void (*Round)(Cache&, char*)>
  static void two_threads(State& state, Share share) {
    struct Own {
      Cache cache;
      Regions regions{cache, 2};
    };
    static std::array<Own, 2> owned;
    const auto thread = static_cast<size_t>(state.thread_index());
    Own& own = owned.at(share == Share::kNothing ? thread : 0);
    char* const buffer = own.regions.at(share == Share::kCache ? thread : 0);
    const OnCore own_core(state.thread_index());
    time_hits(state, [&] { Round(own.cache, buffer); });
  }

  // The other thread starts last: a peer that patches code crashes one that runs it meanwhile.
  static void disturbed(State& state) {
    Cache cache;
    const Regions regions(cache, 1);
    char* const buffer = regions.at(0);
    const std::jthread other([](const std::stop_token& stop) {
      const OnCore second(1);
      while (!stop.stop_requested()) {
        char* own = test::map(nullptr, 64 * kKiB);
        *own = 1;
        munmap(own, 64 * kKiB);
      }
    });
    const OnCore first(0);
    time_hits(state, [&] { hit(cache, buffer); });
  }

  static void after_a_raw_discard(State& state) {
    Cache cache;
    const Regions regions(cache, 2);
    test::must(sys::call(SYS_madvise, regions.at(1), kPage, MADV_DONTNEED) == 0, "madvise");
    char* const buffer = regions.at(0);
    time_hits(state, [&] { hit(cache, buffer); });
  }
};

}  // namespace pinwatch::bench
