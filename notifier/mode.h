// The monitoring mode: which memory this process can watch, and what a hit must do to be safe.
#pragma once

#include <atomic>
#include <cstdint>

#include "base/containers/arena.h"

namespace pinwatch::notifier {

// What is known about the process. open() finds most of these, and the last four can come later.
enum Fact : uint32_t {
  kStarted = 1,
  kCallsReachHooks = 2,      // see hook_status.h
  kRawAllocator = 4,         // a sanitizer's, whose system calls reach no hook
  kKernelSource = 8,         // an event source for host memory is running
  kMprotectLosesPages = 16,  // see base/linux/kernel_trials.h for these two
  kForkLosesPages = 32,
  kModule = 64,      // the source for host memory is the kernel module
  kHadModule = 128,  // it is or was, so the hooks alone would break the promise of no stale hit
  kStrict = 256,     // PINWATCH_STRICT is set, or the kernel source is stopping at exit
  kRawDiscardSeen = 512,
  kRawUnmapSeen = 1024,
  kWantsConfirmations = 2048,  // see want_confirmations()
};

struct Mode {
  bool hooks;          // the hooks are trusted to see the calls of libc and of the allocator
  bool kernel;         // the kernel source is running
  bool module;         // that source is the module, which sees every change in time
  bool always_probes;  // every hit must ask its event source whether an unmap is in flight
  bool hooks_suffice;  // memory that the kernel source cannot watch may be cached all the same
  bool watches_files;  // every truncation that this process makes is seen
  bool mprotect_loses_pages;  // a write after either can copy a pinned page, so both invalidate
  bool fork_loses_pages;

  [[nodiscard]] bool has_only_hooks() const { return hooks_suffice && !kernel; }
  bool operator==(const Mode&) const = default;
};

constexpr Mode decide_mode(uint32_t known) {
  const auto has = [known](uint32_t any) { return (known & any) != 0; };
  const bool hooks = has(kCallsReachHooks) && !has(kRawAllocator);
  const bool module = has(kModule);
  const bool always_probes = !module && (!hooks || has(kStrict | kRawUnmapSeen));
  return {.hooks = hooks,
          .kernel = has(kKernelSource),
          .module = module,
          .always_probes = always_probes,
          .hooks_suffice = !always_probes && !has(kModule | kHadModule | kRawDiscardSeen),
          .watches_files = module || has(kCallsReachHooks),
          .mprotect_loses_pages = !module && has(kMprotectLosesPages),
          .fork_loses_pages = !module && has(kForkLosesPages)};
}

constexpr uint32_t fact(Fact name, bool is_so) { return is_so ? uint32_t{name} : 0; }

[[gnu::visibility("hidden")]] extern ForkWiped<std::atomic<uint32_t>> facts;
inline bool holds(Fact name) { return (facts.load() & name) != 0; }
inline Mode mode() { return decide_mode(facts.load()); }

// Adds a mask of facts, and sends hits to the slow path if the new mode needs that.
void observe(uint32_t learned);

}  // namespace pinwatch::notifier
