// Work whose cost must not grow with the size of something else. Each runs once, at its usual size
// or at ten times that, and gives a figure of its own. rows.py has the units.
#pragma once

#include <pinwatch/pinwatch.h>
#include <sys/resource.h>

#include <filesystem>
#include <fstream>
#include <latch>
#include <sstream>
#include <vector>

#include "tests/bench/contest.h"

namespace pinwatch::bench {

template <class Cache>
class Cliffs {
 public:
  static void add_all() {
    for (const auto& [name, work] : {std::pair("retired_leases", &retired_leases),
                                     {"other_caches", &other_caches},
                                     {"idle_caches", &idle_caches},
                                     {"addresses", &addresses},
                                     {"sleeps", &sleeps<false>},
                                     {"raw_sleeps", &sleeps<true>},
                                     {"interrupts", &interrupts}}) {
      for (const size_t times : {1U, 10U}) {
        const auto run = [work = work, times](State& state) {
          for ([[maybe_unused]] auto once : state) state.counters["figure"] = work(times);
        };
        add((std::string(name) + "_" + std::to_string(times)).c_str(), run)->Iterations(1);
      }
    }
  }

 private:
  static sys::Nanos duration() {
    return (std::getenv("BENCH_BRIEFLY") != nullptr ? 20 : 2500) * sys::kMillisecond;
  }
  static double per_second(double count) {
    return count * sys::kSecond / static_cast<double>(duration());
  }

  static double time_of_a_miss(Cache& cache, size_t misses) {
    const sys::Nanos began = sys::now(CLOCK_THREAD_CPUTIME_ID);
    const Regions regions(cache, misses);
    return static_cast<double>(sys::now(CLOCK_THREAD_CPUTIME_ID) - began) /
           static_cast<double>(misses);
  }

  // A miss while hits hold 2,000 regions whose pages have changed.
  static double retired_leases(size_t times) {
    Cache cache;
    const Regions regions(cache, 2000 * times);
    std::vector<pinwatch_lease> held(2000 * times);
    for (size_t index = 0; index < held.size(); ++index) {
      cache.acquire(regions.at(index), kPage, held[index]);
    }
    madvise(regions.at(0), regions.pages.bytes(), MADV_DONTNEED);
    sys::sleep_for(50 * sys::kMillisecond);
    const double time = time_of_a_miss(cache, 2000);
    for (pinwatch_lease& lease : held) cache.release(lease);
    return time;
  }

  // Each has a thread, the default limits and a region, under the usual 8 MiB of locked memory.
  static void start_idle_caches(size_t count) {
    const rlimit usual{8 * kMiB, 8 * kMiB};
    if (setrlimit(RLIMIT_MEMLOCK, &usual) != 0) cannot_run("RLIMIT_MEMLOCK is too low");
    static std::latch ready(static_cast<ptrdiff_t>(count));
    for (size_t index = 0; index < count; ++index) {
      std::thread([] {
        Cache cache(0, 0);
        const Regions regions(cache, 1);
        use(cache, regions.at(0), kPage);
        ready.count_down();
        pause();
      }).detach();
    }
    ready.wait();
    sys::sleep_for(50 * sys::kMillisecond);
  }

  // A miss at the pin budget beside 20 of those.
  static double other_caches(size_t times) {
    start_idle_caches(20 * times);
    Cache cache(0, 0);
    return time_of_a_miss(cache, 8000);
  }

  // The processor's microseconds in each second beside 20 of those.
  static double idle_caches(size_t times) {
    start_idle_caches(20 * times);
    const sys::Nanos began = sys::now(CLOCK_PROCESS_CPUTIME_ID);
    sys::sleep_for(duration());
    return per_second(static_cast<double>(sys::now(CLOCK_PROCESS_CPUTIME_ID) - began) / 1000);
  }

  // The KiB that the process gains over 2,000 buffers, each 256 MiB above the last.
  static double addresses(size_t times) {
    const auto resident = [] {
      size_t pages = 0;
      std::ifstream("/proc/self/statm") >> pages >> pages;
      return static_cast<double>(pages * kPage) / kKiB;
    };
    Cache cache;
    double before = 0;
    for (size_t index = 0; index < 2000 * times + 100; ++index) {
      if (index == 100) before = resident();
      char* const buffer = test::map(pointer_to((size_t{1} << 40) + index * 256 * kMiB), kMiB);
      use(cache, buffer, kMiB);
      munmap(buffer, kMiB);
    }
    return resident() - before;
  }

  // Calls `round` at that rate on the first core, where our threads run too. Meanwhile `other` runs
  // on the second.
  template <class Round, class Other>
  static void beside(size_t each_second, Round round, Other other) {
    round();
    const std::jthread bystander([&](const std::stop_token& stop) {
      const OnCore second(1);
      other(stop);
    });
    sys::sleep_for(10 * sys::kMillisecond);
    const OnCore first(0);
    cpu_set_t own{};
    sched_getaffinity(0, sizeof(own), &own);
    for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
      std::string name;
      std::ifstream(task.path() / "comm") >> name;
      if (name.starts_with("pinwatch-")) {
        sched_setaffinity(std::stoi(task.path().filename()), sizeof(own), &own);
      }
    }
    const sys::Nanos end = sys::now() + duration();
    for (sys::Nanos next = sys::now(); sys::now() < end;
         next += sys::kSecond / static_cast<sys::Nanos>(each_second)) {
      while (sys::now() < next) sys::relax();
      round();
    }
  }

  // How often in a second a thread that makes hits goes to sleep, beside 5,000 unmaps of cached
  // buffers, or as many raw discards of other pages in its mapping.
  template <bool kIsRaw>
  static double sleeps(size_t times) {
    Cache cache;
    const Regions regions(cache, 1);
    long slept = 0;
    const auto map_round = [&] {
      if (kIsRaw) {
        return static_cast<void>(
            sys::call(SYS_madvise, regions.at(0) + kPage, kPage, MADV_DONTNEED));
      }
      const Pages pages(16);
      use(cache, pages.at(), kPage);
      use(cache, pages.at(), kPage);
    };
    beside(5000 * times, map_round, [&](const std::stop_token& stop) {
      const auto so_far = [] {
        rusage own{};
        getrusage(RUSAGE_THREAD, &own);
        return own.ru_nvcsw;
      };
      for (int warming = 0; warming < 2; ++warming) use(cache, regions.at(0), kPage);
      slept = -so_far();
      while (!stop.stop_requested()) use(cache, regions.at(0), kPage);
      slept += so_far();
    });
    return per_second(static_cast<double>(slept));
  }

  // The interrupts that a thread which only computes gets in a second, beside 15,000 misses. Each
  // region has a hit, and is then invalidated with no unmap, whose TLB flush would interrupt too.
  static double interrupts(size_t times) {
    Cache cache;
    const Pages pages(1);
    double count = 0;
    const auto round = [&] {
      use(cache, pages.at(), kPage);
      use(cache, pages.at(), kPage);
      cache.invalidate(pages.at(), kPage);
    };
    beside(15000 * times, round, [&](const std::stop_token& stop) {
      count = -interrupts_so_far();
      while (!stop.stop_requested()) sys::relax();
      count += interrupts_so_far();
    });
    return per_second(count);
  }

  static double interrupts_so_far() {
    std::ifstream file("/proc/interrupts");
    for (std::string line; std::getline(file, line);) {
      if (!line.ends_with("Function call interrupts")) continue;
      std::istringstream fields(line.substr(line.find(':') + 1));
      double count = 0;
      for (int core = 0; core <= sched_getcpu(); ++core) fields >> count;
      return count;
    }
    cannot_run("/proc/interrupts does not count function calls");
  }
};

}  // namespace pinwatch::bench
