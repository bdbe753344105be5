#pragma once

#include <atomic>

#include "base/arena.h"
#include "base/export.h"
#include "base/lock.h"
#include "base/thread_records.h"
#include "notifier/announcements.h"
#include "notifier/gate.h"
#include "notifier/registry.h"
#include "notifier/thread_stacks.h"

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
  size_t split_budget = 0;
  std::atomic<bool> has_kernel{false};
  std::atomic<bool> whole_mappings{false};  // registers those, in place of splitting them
  std::atomic<bool> wants_confirmations{false};

  ThreadRecords<ThreadStack> stacks;
  Announcements announcements;
  alignas(64) Registry registry;
};

[[gnu::visibility("hidden")]] extern ForkWiped<Process> process;

}  // namespace pinwatch::notifier
