#include "cache/janitor.h"

#include <atomic>
#include <cstdlib>
#include <mutex>

#include "base/arena.h"
#include "base/lock.h"
#include "base/per_thread.h"
#include "base/saved_errno.h"
#include "base/threads.h"
#include "cache/pin_budget.h"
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
  std::atomic<uint64_t> rounds_begun{0};
  std::atomic<uint64_t> rounds_ended{0};
  std::atomic<uintptr_t> thread{0};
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

// Backends allocate, and an allocator maps a heap at a thread's first call. Left until the first
// deregistration, that would land in the hole that the program has just made, and may be about to
// fill with MAP_FIXED.
void make_heap() {
  void* volatile block = std::malloc(1);
  std::free(block);
  state.has_heap.store(true);  // pairs with the load in add()
}

void work() {
  state.thread.store(this_thread(), std::memory_order_relaxed);
  make_heap();
  sys::Nanos due = sys::kNever;
  while (!background_threads_must_end()) {
    state.doorbell.wait(due);
    due = sys::kNever;
    // These two pair with stop(): it sees us tending, or we see it exiting.
    state.tending.store(true);
    ++state.rounds_begun;
    if (!state.exiting.load()) {
      for_each_chore([&](Chore& chore) { due = std::min(due, chore.tend()); });
    }
    state.tending.store(false);
    ++state.rounds_ended;
    state.urgent.wait(sys::now() + kRest);
  }
  state.thread.store(0, std::memory_order_relaxed);
}

// A thread of its own, because only a tool wakes it, and through shared memory.
void answer_tools() {
  trace::Status& status = *trace::own_status();
  for (uint32_t asked = 0; !state.exiting.load() && !background_threads_must_end();) {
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

void wake_answerer() {
  trace::Status& status = *trace::own_status();
  ++status.asked;
  sys::call(SYS_futex, &status.asked, FUTEX_WAKE, 1);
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
    state.started = start_background_thread("pinwatch-tidy", work, hurry);
    if (!state.started) return false;
    // Not for ever: the allocator may want a lock that our caller holds, such as the loader's.
    sys::poll_until(sys::kSecond, [] { return state.has_heap.load(); });
    std::atexit(stop);
    if (trace::own_status() != nullptr) {
      start_background_thread("pinwatch-status", answer_tools, wake_answerer);
    }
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

bool is_this_thread() { return state.thread.load(std::memory_order_relaxed) == this_thread(); }

void wait_for_a_round(sys::Nanos patience) {
  const uint64_t begun = state.rounds_begun.load();
  hurry();
  if (!is_this_thread()) {
    sys::poll_until(patience, [&] { return state.rounds_ended.load() > begun; });
  }
}

bool enforce_pin_budget(size_t budget) {
  bool retired = false;
  for (size_t used = pin_budget::used().load(); used > budget;) {
    const Chore* largest = nullptr;
    size_t most = 0;
    for_each_chore([&](Chore& chore) {
      const size_t bytes = chore.idle_bytes_in_budget();
      if (bytes > most) largest = &chore;
      most = std::max(most, bytes);
    });
    for_each_chore([&](Chore& chore) {
      if (&chore == largest) chore.retire_idle_bytes(used - budget);
    });
    if (const size_t before = std::exchange(used, pin_budget::used().load()); used >= before) break;
    retired = true;
  }
  if (retired) wake();
  return retired;
}

Eviction::Eviction(size_t bytes, Reserves reserves)
    : needed_(bytes),
      next_(bytes != 0 ? bytes : size_t{256} << 10),
      reserves_(reserves),
      seen_(deregistrations.load()) {}

bool Eviction::make_room() {
  const NoCancellation no_cancellation;
  const SavedErrno saved;
  if (++rounds_ > 64 || needed_ > pin_budget::enforced_memlock()) return false;
  for_each_chore([&](Chore& chore) { chore.shed(next_); });
  if (deregistrations.load() == seen_ && reserves_ == Reserves::kGiveUp) {
    for_each_chore([](Chore& chore) { chore.shed_reserves(); });
  }
  next_ = std::min(next_, SIZE_MAX / 2) * 2;
  const uint64_t now = deregistrations.load();
  return std::exchange(seen_, now) != now;
}

}  // namespace pinwatch::cache::janitor
