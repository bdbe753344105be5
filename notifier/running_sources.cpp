#include "notifier/running_sources.h"

#include "notifier/marks.h"
#include "notifier/notifier.h"

namespace pinwatch::notifier {

static constinit Source* offered = nullptr;  // in order of preference; complete before start()

void offer(Source& source) {
  Source** place = &offered;
  while (*place != nullptr && (*place)->traits.preference > source.traits.preference) {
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

// NOLINTNEXTLINE(readability-convert-member-functions-to-static): it needs a live Delivery
void Delivery::report(Change change) {
  const checks::InHook in_hook;
  if (process.in_flight.overlaps(change.range)) change.stage = Change::Stage::kDuplicate;
  process.registry.post(change, Registry::kNoWait);
}

void sources::start() {
  for (Source* source = offered; source != nullptr; source = source->next) {
    std::atomic<Source*>& place = process.sources[source->traits.memory];
    if (place.load() != nullptr || !source->start(*process.settings)) continue;
    place.store(source);
    if (source->traits.marks) marks::use(*static_cast<MarkingSource*>(source));
  }
}

bool sources::stop() {
  bool any = false;
  for (std::atomic<Source*>& place : process.sources) {
    if (place.load() == marks::running()) continue;
    Source* const source = place.exchange(nullptr);
    if (source != nullptr && !source->stop()) place.store(source);
    any |= source != nullptr;
  }
  return any;
}

void sources::drop_inherited() {
  for (Source* source = offered; source != nullptr; source = source->next) source->drop_inherited();
}

bool sources::probe(Source& source) {
  if (running(source.traits.memory) != &source) return false;
  int error = 0;
  sys::poll_until(kBriefWait, [&] { return (error = source.probe()) != -EAGAIN; });
  if (error != 0 && error != -EAGAIN &&
      process.sources[source.traits.memory].exchange(nullptr) != nullptr) {
    process.registry.post(Change::everything());  // no watch can be revalidated any more
  }
  // The kernel's load, which found no change in flight, must come before the caller's next ones.
  std::atomic_thread_fence(std::memory_order_acquire);
  return error == 0;
}

}  // namespace pinwatch::notifier
