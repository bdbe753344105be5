// The monitoring mode: which memory this process can watch, and what a hit must do to be safe.
#pragma once

#include <cstdint>

namespace pinwatch::notifier {

// What is known about the process. start() finds most of these, and the last four can come later.
enum Fact : uint32_t {
  kStarted = 1,
  kCallsReachHooks = 2,   // the loader binds every hooked symbol to us
  kRebound = 4,           // it does not, and we have written the hooks into the callers' tables
  kAllocatorIsKnown = 8,  // it is glibc's, or one that unmaps through libc's symbols
  kGlibcAllocator = 16,
  kKernelSource = 32,         // an event source for host memory is running
  kHeapTopsAreKnown = 64,     // glibc trims only the top of a heap, and malloc_trim reaches a hook
  kMprotectLosesPages = 128,  // see base/kernel_trials.h for these two
  kForkLosesPages = 256,
  kModule = 512,      // the source for host memory is the kernel module
  kHadModule = 1024,  // it is or was, so the hooks alone would break the promise of no stale hit
  kStrict = 2048,     // PINWATCH_STRICT is set, or the kernel source is stopping at exit
  kRawDiscardSeen = 4096,
  kRawUnmapSeen = 8192,
  kHooksBypassed = 16384,  // some code calls glibc directly; see hook_status.h
};

struct Mode {
  bool hooks;            // the hooks are trusted to see every call of libc's functions
  bool kernel;           // the kernel source is running
  bool module;           // that source is the module, which sees every change in time
  bool rebound;          // objects that are loaded later must be rebound too
  bool always_probes;    // every hit must ask its event source whether an unmap is in flight
  bool hooks_suffice;    // memory that the kernel source cannot watch may be cached all the same
  bool watches_files;    // every truncation that this process makes is seen
  bool follows_free;     // glibc may unmap freed pages unseen, so they need revalidation
  bool knows_heap_tops;  // without a source, freed pages below an allocated block may stay cached
  bool mprotect_loses_pages;  // a write after either can copy a pinned page, so both invalidate
  bool fork_loses_pages;

  bool operator==(const Mode&) const = default;
};

constexpr Mode decide_mode(uint32_t facts) {
  const auto has = [facts](uint32_t any) { return (facts & any) != 0; };
  const bool hooked = has(kAllocatorIsKnown) && has(kCallsReachHooks | kRebound);
  const bool module = has(kModule);
  const bool always_probes = !module && (!hooked || has(kStrict | kRawUnmapSeen | kHooksBypassed));
  // An object that is loaded after rebinding bypasses the hooks until the next miss. So rebound
  // hooks count only beside the kernel source.
  return {
      .hooks = hooked && !has(kHooksBypassed) && (has(kKernelSource) || !has(kRebound)),
      .kernel = has(kKernelSource),
      .module = module,
      .rebound = has(kRebound),
      .always_probes = always_probes,
      .hooks_suffice = !always_probes && !has(kModule | kHadModule | kRebound | kRawDiscardSeen),
      .watches_files = module || (has(kCallsReachHooks) && !has(kHooksBypassed)),
      .follows_free = hooked && has(kGlibcAllocator),
      .knows_heap_tops = hooked && has(kGlibcAllocator) && has(kHeapTopsAreKnown),
      .mprotect_loses_pages = !module && has(kMprotectLosesPages),
      .fork_loses_pages = !module && has(kForkLosesPages)};
}

Mode mode();

// Adds a mask of facts, and sends hits to the slow path if the new mode needs that.
void observe(uint32_t facts);
// The opposite for kHooksBypassed, which is the only observed fact that can end.
void end_of_bypass();

}  // namespace pinwatch::notifier
