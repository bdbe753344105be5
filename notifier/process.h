#pragma once

#include <atomic>

#include "base/arena.h"
#include "base/export.h"
#include "base/lock.h"
#include "base/per_thread.h"
#include "base/thread_records.h"
#include "notifier/announcements.h"
#include "notifier/gate.h"
#include "notifier/registry.h"
#include "notifier/thread_stacks.h"
#include "notifier/trace.h"

namespace pinwatch::notifier {

// How long an acquire waits for another thread's release before it registers uncached.
inline constexpr sys::Nanos kBriefWait = 10 * sys::kMillisecond;

// The notifier's state. It needs no constructor, so hooks work before any has run, and the child
// of a fork starts with it empty.
struct Process {
  Gate gate;

  // The rung of the ladder. start() sets it, and publishes it with `incarnation`.
  alignas(64) std::atomic<uint32_t> incarnation{0};
  Lock starting;
  bool symbols_hooked = false;
  bool has_hooks = false;  // that or rebinding, and the allocator's releases do not get past them
  // Set if the hooks are in effect by rebinding. An object that is loaded later gets past them
  // until this is called, so they count only beside the kernel source.
  bool (*rebind_new_objects)() = nullptr;
  bool frees_raise_doubt = false;
  std::atomic<bool> has_kernel{false};
  std::atomic<bool> wants_confirmations{false};

  // Values of this_thread(), or 0. Each is only compared by the thread that stored it.
  std::atomic<uintptr_t> main_thread{0};
  std::atomic<uintptr_t> reader_thread{0};

  alignas(64) std::atomic<uint64_t> ended_releases{0};
  std::atomic<size_t> heap_pieces{0};  // see whole_mappings.cpp

  PerThread<Range> releasing;   // the scope of the innermost Release
  PerThread<bool> hook_trials;  // whether the call under trial has reached a hook
  PerThread<bool> unwinding;
  PerThread<trace::Timing> timings;

  ThreadRecords<ThreadStack> stacks;
  Announcements announcements;
  alignas(64) Registry registry;
};

[[gnu::visibility("hidden")]] extern ForkWiped<Process> process;

}  // namespace pinwatch::notifier
