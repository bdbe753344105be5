#include "notifier/source.h"

#include "notifier/hook_callbacks.h"
#include "notifier/registry.h"

namespace pinwatch::notifier {
namespace {

constinit Source* offered = nullptr;  // in order of preference; complete before start()

struct State {
  Source* started = nullptr;              // it may have been lost since
  std::atomic<Source*> running{nullptr};  // start() pairs with running()

  alignas(64) Lock<LockRank::kDelivery> delivery_lock;
  std::atomic<uint32_t> deliveries{0};  // odd during a Delivery; pairs with wait_for_delivery()
};
PINWATCH_FORK_WIPED(State, state);

void post(Change change, sys::Nanos timeout) {
  const checks::InHook in_hook;
  if (registry.in_flight.overlaps(change.range)) change.stage = Change::Stage::kDuplicate;
  registry.post(change, timeout);
}

// No watch can be revalidated any more. The first change is for the threads that find no source and
// so wait for nothing, and the second for the watches that were armed in between.
void lose_source() {
  registry.post(Change::events_were_lost());
  facts.fetch_and(~uint32_t{kKernelSource | kModule});
  if (state.running.exchange(nullptr) != nullptr) registry.post(Change::events_were_lost());
}

}  // namespace

Delivery::Delivery() {
  state.delivery_lock.lock();
  ++state.deliveries;
  slow_path.raise(SlowPathFlags::kDelivering);
  hook_callbacks::call(&HookCallbacks::before_delivery);
}

Delivery::~Delivery() {
  slow_path.lower(SlowPathFlags::kDelivering);
  ++state.deliveries;
  state.delivery_lock.unlock();
}

// NOLINTNEXTLINE(readability-convert-member-functions-to-static): it needs a live Delivery
void Delivery::report(Change change) { post(change, Registry::kNoWait); }

namespace sources {

void report(Change change) { post(change, Registry::kHookTimeout); }

void offer(Source& source) { source.next = std::exchange(offered, &source); }

// What the hooks alone have remembered of a mapping is not registered with the source.
void start(const Settings& settings) {
  Source* source = offered;
  while (source != nullptr && !source->start(settings)) source = source->next;
  state.started = source;
  if (source == nullptr) return;
  state.running.store(source);
  observe(kKernelSource);
  registry.forget_mapping(Range::everything());
}

void stop() {
  if (state.started == nullptr) return;
  if (!holds(kModule)) lose_source();
  std::exchange(state.started, nullptr)->stop();
}

void drop_inherited() {
  for (Source* source = offered; source != nullptr; source = source->next) source->drop_inherited();
}

Source* running() { return state.running.load(); }

bool probe(Source& source) {
  if (running() != &source) return false;
  int error = 0;
  sys::poll_until(kBriefWait, [&] { return (error = source.probe()) != -EAGAIN; });
  if (error != 0 && error != -EAGAIN) lose_source();
  // The kernel's load, which found no change in flight, must come before the caller's next ones.
  std::atomic_thread_fence(std::memory_order_acquire);
  return error == 0;
}

void probe_module() {
  if (Source* const module = mode().module ? running() : nullptr) probe(*module);
}

void wait_for_delivery(sys::Nanos timeout) {
  const uint32_t seen = state.deliveries.load();
  if (seen % 2 != 0) sys::poll_until(timeout, [&] { return state.deliveries.load() != seen; });
}

void wait_for_reported_changes(Range pages) {
  if (const uint32_t seen = state.deliveries.load(); seen % 2 != 0) {
    sys::poll_until(sys::kNever, [&] {
      Source* const source = running();
      return state.deliveries.load() != seen ||
             (source != nullptr && !source->may_be_delivering(pages));
    });
  }
  if (slow_path.has_backlog() && !registry.interrupted_its_holder()) {
    const std::lock_guard apply_it(registry);
  }
}

bool this_thread_delivers() { return state.delivery_lock.is_held_by_this_thread(); }

}  // namespace sources
}  // namespace pinwatch::notifier
