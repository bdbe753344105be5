// Private to this folder.
#pragma once

#include "base/thread_records.h"
#include "notifier/in_flight_unmaps.h"
#include "notifier/mode.h"
#include "notifier/registry.h"
#include "notifier/sources/source.h"
#include "notifier/thread_stacks.h"

namespace pinwatch::notifier {

// How long an acquire waits for another thread's unmap before it registers without caching.
inline constexpr sys::Nanos kBriefWait = 10 * sys::kMillisecond;

// The notifier's state. It needs no constructor, so hooks work before any has run, and the child of
// a fork starts with it empty.
struct Process {
  // start() sets these four, and its store of the first pairs with the load in fork_generation().
  std::atomic<uint32_t> fork_generation{0};
  const Settings* settings = nullptr;
  bool (*rebind_new_objects)() = nullptr;
  Range allocator_code;
  Lock<LockRank::kStartUp> starting;

  std::atomic<uint32_t> facts{0};        // observe() pairs with mode()
  std::atomic<Source*> source{nullptr};  // sources::start() pairs with sources::running()
  // It stays set if the source is lost. marks::use() pairs with its readers.
  std::atomic<MarkingSource*> marking_source{nullptr};
  std::atomic<bool> wants_confirmations{false};  // publishes nothing
  std::atomic<uintptr_t> main_thread{0};         // relaxed: only that thread compares it

  alignas(64) Lock<LockRank::kDelivery> delivery_lock;
  std::atomic<uintptr_t> delivering_thread{0};  // relaxed: only that thread compares it
  std::atomic<uint32_t> deliveries{0};  // odd during a Delivery; pairs with wait_for_delivery()

  alignas(64) std::atomic<uint64_t> ended_calls{0};  // ~HookedCall() pairs with version()
  std::atomic<size_t> heap_pieces{0};                // publishes nothing
  std::atomic<size_t> pieces_for_last_pages{0};      // publishes nothing

  PerThread<Range> innermost_call;  // the scope of the thread's innermost HookedCall
  PerThread<bool> hook_trials;      // whether the call under trial has reached a hook

  ThreadRecords<ThreadStack> stacks;
  InFlightUnmaps in_flight;
  alignas(64) Registry registry;
};

[[gnu::visibility("hidden")]] extern ForkWiped<Process> process;

}  // namespace pinwatch::notifier
