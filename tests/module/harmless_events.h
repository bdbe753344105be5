// Events that call an MMU notifier, and that take no pinned page away. The guest must have two NUMA
// nodes. Each is given whole huge pages, and throws if the kernel did not go through with it.
#pragma once

#include <linux/mempolicy.h>

#include <functional>
#include <vector>

#include "tests/module/device.h"
#include "tests/support/process.h"

namespace pinwatch::test {

inline constexpr size_t kHugePage = 2 * kMiB;

inline size_t vm_counter(const char* name) { return status_bytes(name, "/proc/vmstat") / kKiB; }

// Unlike mbind, this does not hold the lock of the address space while it migrates.
inline void try_to_migrate(Range pages) {
  std::vector<uintptr_t> addresses;
  for (uintptr_t page = pages.start; page < pages.end; page += kPage) addresses.push_back(page);
  std::vector<int> results(addresses.size());
  for (const int node : {0, 1}) {
    const std::vector<int> nodes(addresses.size(), node);
    must(sys::call(SYS_move_pages, 0, addresses.size(), addresses.data(), nodes.data(),
                   results.data(), MPOL_MF_MOVE) >= 0,
         "move_pages");
  }
}

struct HarmlessEvent {
  const char* name;
  void (*cause)(Range pages);
  bool write_protects = false;
};

inline const std::array kHarmlessEvents{
    // The library's own handler would deregister the region before a call of fork.
    HarmlessEvent{"raw_fork",
                  [](Range) {
                    const long child = sys::call(SYS_clone, SIGCHLD, 0, 0, 0, 0);
                    if (child == 0) _exit(0);
                    must(waitpid(static_cast<pid_t>(child), nullptr, 0) == child, "waitpid");
                  }},
    HarmlessEvent{"mprotect",
                  [](Range pages) {
                    for (const int protection : {PROT_READ, PROT_NONE, kReadWrite}) {
                      must(mprotect(pages.pointer(), pages.size(), protection) == 0, "mprotect");
                      sys::sleep_for(20 * sys::kMillisecond);
                    }
                  },
                  true},
    HarmlessEvent{"soft_dirty", [](Range) { write_setting("/proc/self/clear_refs", "4"); }, true},
    HarmlessEvent{"compaction", [](Range) { write_setting("/proc/sys/vm/compact_memory", "1"); }},
    HarmlessEvent{"migration", try_to_migrate},
    HarmlessEvent{"migration_without_access",
                  [](Range pages) {
                    must(mprotect(pages.pointer(), pages.size(), PROT_NONE) == 0, "mprotect");
                    for (const unsigned long nodes : {1UL, 2UL}) {
                      const int error = sys::status(SYS_mbind, pages.start, pages.size(), MPOL_BIND,
                                                    &nodes, 3, MPOL_MF_MOVE);
                      must(error == 0 || error == -EIO, "mbind");
                    }
                    sys::sleep_for(50 * sys::kMillisecond);
                    must(mprotect(pages.pointer(), pages.size(), kReadWrite) == 0, "mprotect");
                  },
                  true},
    HarmlessEvent{"numa_balancing",
                  [](Range pages) {
                    write_setting("/proc/sys/kernel/numa_balancing", "1");
                    // The kernel leaves out a process with one thread, and what it does not touch.
                    const Pages busy(64);
                    const size_t before = vm_counter("numa_hint_faults");
                    const bool happened = eventually([&] {
                      std::memset(busy.at(), 1, busy.bytes());
                      *pointer_to<volatile char>(pages.start) = 1;
                      spin_for(10 * sys::kMillisecond);
                      return vm_counter("numa_hint_faults") > before + 64;
                    });
                    write_setting("/proc/sys/kernel/numa_balancing", "0");
                    must(happened, "NUMA balancing");
                  }},
    // The pin defeats it. Before Linux 6.1 the call is unknown, and khugepaged gets the time.
    HarmlessEvent{"collapse",
                  [](Range pages) {
                    constexpr int kCollapse = 25;
                    must(madvise(pages.pointer(), pages.size(), MADV_HUGEPAGE) == 0, "madvise");
                    madvise(pages.pointer(), pages.size(), kCollapse);
                    sys::sleep_for(200 * sys::kMillisecond);
                  }},
    HarmlessEvent{
        "huge_page_split",
        [](Range pages) { must(madvise(pages.pointer(), kPage, MADV_DONTDUMP) == 0, "madvise"); }},
    HarmlessEvent{"reclaim",
                  [](Range pages) {
                    must(madvise(pages.pointer(), pages.size(), MADV_PAGEOUT) == 0, "madvise");
                  }},
};

struct HarmlessMemory {
  const char* name;
  int flags;
  int advice;
};

inline const std::array kHarmlessMemory{
    HarmlessMemory{"small pages", kAnonymous, MADV_NOHUGEPAGE},
    HarmlessMemory{"huge pages", kAnonymous, MADV_HUGEPAGE},
    HarmlessMemory{"shared memory", MAP_SHARED | MAP_ANONYMOUS, MADV_NOHUGEPAGE}};

// Maps and writes one huge page's worth of it, in a room that is twice as large.
inline Range fill(const Pages& room, const HarmlessMemory& memory) {
  const Range pages = Range::clamped(round_up(room.range().start, kHugePage), kHugePage);
  map(pages.pointer(), kHugePage, memory.flags | MAP_FIXED);
  must(madvise(pages.pointer(), kHugePage, memory.advice) == 0, "madvise");
  std::memset(pages.pointer(), 1, kHugePage);
  return pages;
}

// Transparent huge pages that have only been read, so that each is the kernel's huge zero page.
class ReadHugePages {
 public:
  explicit ReadHugePages(size_t count) : room_((count + 1) * kHugePage / kPage) {
    range_ = Range::clamped(round_up(room_.range().start, kHugePage), count * kHugePage);
    must(madvise(range_.pointer(), range_.size(), MADV_HUGEPAGE) == 0, "madvise");
    for (uintptr_t page = range_.start; page < range_.end; page += kHugePage) {
      must(*pointer_to<volatile char>(page) == 0, "reading");
    }
  }
  [[nodiscard]] Range range() const { return range_; }

 private:
  Pages room_;
  Range range_;
};

// Gives `check` each event, with a huge page's worth of each kind of memory.
inline void for_each_harmless_event(
    const std::function<void(Range, const std::function<void()>&)>& check) {
  for (const HarmlessEvent& event : kHarmlessEvents) {
    for (const HarmlessMemory& memory : kHarmlessMemory) {
      // There the next write really does take the pinned page away.
      if (event.write_protects && memory.flags == kAnonymous && !sys::kernel_is_at_least(5, 19)) {
        continue;
      }
      SCOPED_TRACE(std::string(event.name) + " on " + memory.name);
      const Pages room(2 * kHugePage / kPage);
      const Range pages = fill(room, memory);
      check(pages, [&] { event.cause(pages); });
    }
  }
}

}  // namespace pinwatch::test
