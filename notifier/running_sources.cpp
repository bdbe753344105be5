#include "notifier/running_sources.h"

#include "notifier/marks.h"
#include "notifier/notifier.h"

namespace pinwatch::notifier {

static constinit Source* offered = nullptr;  // in order of preference; complete before start()

void offer(Source& source) {
  Source** place = &offered;
  while (*place != nullptr && (*place)->preference > source.preference) {
    place = &(*place)->next;
  }
  source.next = std::exchange(*place, &source);
}

Delivery::Delivery() {
  process.delivery_lock.lock();
  process.delivering_thread.store(this_thread(), std::memory_order_relaxed);
  ++process.deliveries;
  slow_path.raise(SlowPathFlags::kDelivering);
  hook_callbacks::call(&HookCallbacks::before_delivery);
}

Delivery::~Delivery() {
  slow_path.lower(SlowPathFlags::kDelivering);
  ++process.deliveries;
  process.delivering_thread.store(0, std::memory_order_relaxed);
  process.delivery_lock.unlock();
}

static void post_from_source(Change change, sys::Nanos timeout) {
  const checks::InHook in_hook;
  if (process.in_flight.overlaps(change.range)) change.stage = Change::Stage::kDuplicate;
  process.registry.post(change, timeout);
}

// NOLINTNEXTLINE(readability-convert-member-functions-to-static): it needs a live Delivery
void Delivery::report(Change change) { post_from_source(change, Registry::kNoWait); }

// It waits for the registry's lock, since a change in the backlog would slow every hit down.
void MarkingSource::report(Change change) { post_from_source(change, Registry::kHookTimeout); }

void sources::start() {
  for (Source* source = offered; source != nullptr && running() == nullptr; source = source->next) {
    if (!source->start(*process.settings)) continue;
    process.source.store(source);
    if (source->is_marking) marks::use(*static_cast<MarkingSource*>(source));
  }
}

bool sources::stop() {
  if (running() == marks::running()) return false;
  Source* const source = process.source.exchange(nullptr);
  if (source != nullptr && !source->stop()) process.source.store(source);
  return source != nullptr;
}

void sources::drop_inherited() {
  for (Source* source = offered; source != nullptr; source = source->next) source->drop_inherited();
}

bool sources::probe(Source& source) {
  if (running() != &source) return false;
  int error = 0;
  sys::poll_until(kBriefWait, [&] { return (error = source.probe()) != -EAGAIN; });
  if (error != 0 && error != -EAGAIN) {
    // No watch can be revalidated any more. The first change is for the threads that find no source
    // and so wait for nothing, and the second for the watches that were armed in between.
    process.registry.post(Change::everything());
    if (process.source.exchange(nullptr) != nullptr) process.registry.post(Change::everything());
  }
  // The kernel's load, which found no change in flight, must come before the caller's next ones.
  std::atomic_thread_fence(std::memory_order_acquire);
  return error == 0;
}

}  // namespace pinwatch::notifier
