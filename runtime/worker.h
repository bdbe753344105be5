// The worker thread. Hooks and event sources may only mark a registration as invalid, and this
// thread then deregisters it.
#pragma once

#include <atomic>
#include <cstddef>

#include "base/containers/list.h"
#include "base/export.h"
#include "base/function_ref.h"
#include "base/linux/sys.h"
#include "base/scoped.h"
#include "trace/format.h"

namespace pinwatch::worker {

// Something that needs the worker thread: a cache, a pool of grants or an adapter.
class Task {
 public:
  // Runs on the worker thread after each wake() that is for it, and when it is due. Returns the
  // time at which it wants to run next.
  virtual sys::Nanos run() = 0;

  // These two run on any thread whose call has failed with ENOMEM. The first unpins this many idle
  // bytes. The second unpins what is not idle but can be done without.
  virtual void evict_idle(size_t /*bytes*/, bool /*on_gpu*/) {}
  virtual void evict_reserves() {}
  // If not, a call on another task must not use those two. It asks this one's owner to unpin, and
  // waits briefly.
  virtual bool accepts_this_thread() { return true; }
  virtual void request_eviction(size_t /*bytes*/, bool /*on_gpu*/) {}

  // These two enforce the pin budget, on any thread. The first takes no lock. The second only
  // retires regions while the budget is exceeded, and leaves their deregistration to run().
  [[nodiscard]] virtual size_t idle_bytes_in_budget() const { return 0; }
  virtual void retire_for_budget() {}

  // On a thread that is about to fork, after a run() that has seen fork_pins::is_forking(). False
  // if private pages are still pinned that no holder of a lease may have asked for.
  virtual bool finish_unpinning_for_fork() { return true; }

  // Whether run() goes on after exit has begun. Most tasks call code of the program's, whose state
  // the exit handlers are destroying.
  [[nodiscard]] virtual bool runs_during_exit() const { return false; }

  // Adds its counters to what `pinwatch top` shows.
  virtual void add_to(trace::Totals& /*totals*/) {}

  // Only worker.cpp uses these, under its lock.
  ListLink<Task> link;
  unsigned visitors = 0;
  bool leaving = false;
  std::atomic<sys::Nanos> slow_until{0};  // these two need no lock
  std::atomic<bool> is_woken{false};
  sys::Nanos due_at = 0;  // the worker thread's own

 protected:
  ~Task() = default;
};

// The worker thread calls this 100 ms after tidy_later(), which is safe in a hook. The notifier
// sets it at load.
[[gnu::visibility("hidden")]] inline constinit std::atomic<void (*)()> tidy{nullptr};
void tidy_later();

// Starts the thread unless it runs. False if it cannot be started.
PINWATCH_EXPORT bool start();
// Whether the thread has yet to make its first call of the allocator.
bool is_starting();

PINWATCH_EXPORT void add(Task& task);
// Waits until no thread is inside one of the task's functions.
void remove(Task& task);

// These are safe in a hook and in a signal handler. The first makes one task run, and the others
// all. The worker pauses for 1 ms after each round, and kNow and wake_now() end that pause.
enum class When : bool { kAfterPause, kNow };
void wake(Task& task, When when = When::kAfterPause);
PINWATCH_EXPORT void wake();
PINWATCH_EXPORT void wake_now();
PINWATCH_EXPORT bool is_this_thread();

// Whether exit has begun. The destructors that run next may take a backend's state with them.
bool is_exiting();

// Keeps exit waiting for a moment, while another thread of ours is in a backend. Make it before the
// call of is_exiting().
struct InBackend : Immovable {
  InBackend();
  ~InBackend();
};

// Whether the worker has been inside one task for milliseconds, in a slow backend or preempted.
bool is_held_up();
// Whether it sleeps in the kernel for a lock that the caller may hold, as far as /proc tells. It is
// safe in a hook.
PINWATCH_EXPORT bool may_wait_for_this_thread();
// Whether this task holds it up, or has lately.
bool is_slow(const Task& task);

// Waits until every task has run once more. Returns false if the time is over first.
enum class IfHeldUp : bool { kReturn, kWait };
bool wait_for_a_round(sys::Nanos timeout, IfHeldUp if_held_up = IfHeldUp::kReturn);

// For a task: whether a thread is in wait_for_a_round() for this one, so that no work may be put
// off.
bool round_is_awaited();

// These call `visit` on the calling thread, with no lock held.
void for_each_task(FunctionRef<void(Task&)> visit);
void for_task_with_most_idle_bytes(FunctionRef<void(Task&)> visit);

}  // namespace pinwatch::worker
