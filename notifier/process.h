// Private to this folder.
#pragma once

#include "notifier/in_flight_unmaps.h"
#include "notifier/mode.h"
#include "notifier/registry.h"
#include "notifier/source.h"

namespace pinwatch::notifier {

// How long an acquire waits for another thread's unmap before it registers without caching.
inline constexpr sys::Nanos kBriefWait = 10 * sys::kMillisecond;

// The notifier's state. It needs no constructor, so hooks work before any has run, and the child of
// a fork starts with it empty.
struct Process {
  // start() sets these two, and its store of the first pairs with the load in fork_generation().
  std::atomic<uint32_t> fork_generation{0};
  const Settings* settings = nullptr;
  Lock<LockRank::kStartUp> starting;

  std::atomic<uint32_t> facts{0};        // observe() pairs with mode()
  std::atomic<Source*> source{nullptr};  // sources::start() pairs with sources::running()
  // It stays set if the source is lost. marks::use() pairs with its readers.
  std::atomic<MarkingSource*> marking_source{nullptr};
  std::atomic<bool> wants_confirmations{false};  // publishes nothing

  alignas(64) Lock<LockRank::kDelivery> delivery_lock;
  std::atomic<uintptr_t> delivering_thread{0};  // relaxed: only that thread compares it
  std::atomic<uint32_t> deliveries{0};  // odd during a Delivery; pairs with wait_for_delivery()

  // A hook's addition pairs with remember_mapping().
  alignas(64) std::atomic<uint64_t> ended_calls{0};

  InFlightUnmaps in_flight;
  alignas(64) Registry registry;
};

[[gnu::visibility("hidden")]] extern ForkWiped<Process> process;

}  // namespace pinwatch::notifier
