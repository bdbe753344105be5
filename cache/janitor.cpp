#include "cache/janitor.h"

#include <atomic>
#include <cstdlib>
#include <mutex>

#include "base/arena.h"
#include "base/lock.h"
#include "base/threads.h"
#include "notifier/status.h"

namespace pinwatch::cache::janitor {
namespace {

// While it rests, wake() needs no system call. So a stream of releases pays for one wake-up.
constexpr sys::Nanos kRest = sys::kMillisecond;

struct State {
  Doorbell doorbell;
  Doorbell urgent;
  Lock lock;  // never held around a chore
  Condition left;
  List<Chore, &Chore::link> chores;
  bool started = false;
  std::atomic<bool> has_heap{false};
  std::atomic<bool> exiting{false};
  std::atomic<bool> tending{false};
};
constinit ForkWiped<State> state;

[[gnu::constructor]] void load() { state.arm_wipe(); }

template <class Visit>
void for_each_chore(Visit visit) {
  std::unique_lock guard(state.lock);
  for (Chore* chore = state.chores.first(); chore != nullptr; chore = chore->link.next) {
    if (chore->leaving) continue;
    ++chore->visitors;
    guard.unlock();
    visit(*chore);
    guard.lock();
    --chore->visitors;
    state.left.notify_all();
  }
}

PINWATCH_THREAD_LOCAL bool is_janitor = false;

// Backends allocate, and an allocator maps a heap at a thread's first call. Left until the first
// deregistration, that would land in the hole that the program has just made, and may be about to
// fill with MAP_FIXED.
void make_heap() {
  void* volatile block = std::malloc(1);
  std::free(block);
  state.has_heap.store(true);  // pairs with the load in add()
}

void work() {
  is_janitor = true;
  make_heap();
  sys::Nanos due = sys::kNever;
  while (true) {
    state.doorbell.wait(due);
    due = sys::kNever;
    // These two pair with stop(): it sees us tending, or we see it exiting.
    state.tending.store(true);
    if (!state.exiting.load()) {
      for_each_chore([&](Chore& chore) { due = std::min(due, chore.tend()); });
    }
    state.tending.store(false);
    state.urgent.wait(sys::now() + kRest);
  }
}

// A thread of its own, because only a tool wakes it, and through shared memory.
void answer_tools() {
  trace::Status& status = *trace::own_status();
  for (uint32_t asked = 0; !state.exiting.load();) {
    sys::call(SYS_futex, &status.asked, FUTEX_WAIT, asked, nullptr);
    asked = status.asked.load();
    Totals totals;
    for_each_chore([&](Chore& chore) { chore.add_to(totals); });
    status.totals.hits.store(totals.hits);
    status.totals.misses.store(totals.misses);
    status.totals.regions.store(totals.regions);
    status.totals.cached_bytes.store(totals.bytes);
    status.answered.store(asked);
    sys::sleep_for(20 * sys::kMillisecond);  // however often it is asked
  }
}

// The destructors that run next may take a backend's state with them. The kernel unpins the rest.
void stop() {
  state.exiting.store(true);
  sys::poll_until(100 * sys::kMillisecond, [] { return !state.tending.load(); });
}

}  // namespace

constinit std::atomic<uint64_t> deregistrations{0};

bool add(Chore& chore) {
  const std::lock_guard guard(state.lock);
  if (!state.started) {
    state.started = start_background_thread("pinwatch-tidy", work);
    if (!state.started) return false;
    // Not for ever: the allocator may want a lock that our caller holds, such as the loader's.
    sys::poll_until(sys::kSecond, [] { return state.has_heap.load(); });
    std::atexit(stop);
    if (trace::own_status() != nullptr) start_background_thread("pinwatch-status", answer_tools);
  }
  chore.visitors = 0;  // a static one may have had some in the parent
  state.chores.append(chore);
  return true;
}

void remove(Chore& chore) {
  const std::lock_guard guard(state.lock);
  chore.leaving = true;
  state.left.wait(state.lock, [&] { return chore.visitors == 0; });
  state.chores.remove(chore);
}

void wake() { state.doorbell.ring(); }

void hurry() {
  wake();
  state.urgent.ring();
}

bool is_this_thread() { return is_janitor; }

void shed_everywhere(size_t bytes) {
  for_each_chore([&](Chore& chore) { chore.shed(bytes); });
}

}  // namespace pinwatch::cache::janitor
