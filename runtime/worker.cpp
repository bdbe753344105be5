#include "runtime/worker.h"

#include <array>
#include <cstdlib>
#include <mutex>

#include "base/containers/arena.h"
#include "base/linux/descriptor.h"
#include "base/lock.h"
#include "base/threads.h"
#include "trace/trace.h"

namespace pinwatch::worker {
namespace {

// During this pause after each round wake() makes no system call, so many unmaps share one wake-up.
constexpr sys::Nanos kPause = sys::kMillisecond;

// A task is slow once one run has taken this long, and counts as slow for a second afterwards.
constexpr sys::Nanos kSlowRun = 2 * sys::kMillisecond;

struct State {
  WakeUp own_wake_up;
  std::atomic<WakeUp*> shared_wake_up{nullptr};  // in the status page, where a tool can signal it
  WakeUp urgent;
  Lock<LockRank::kLeaf> lock;  // never held around a task
  Condition left;
  List<Task, &Task::link> tasks;
  std::atomic<bool> has_heap{false};   // work() pairs with start()
  std::atomic<void*> block{nullptr};   // start() pairs with work()
  std::atomic<bool> exiting{false};    // stop() pairs with work()
  std::atomic<int> in_backends{0};     // InBackend pairs with stop()
  std::atomic<bool> wakes_all{false};  // wake() pairs with work(), as does Task::is_woken
  std::atomic<uint64_t> awaited_round{0};
  std::atomic<uint64_t> rounds_begun{0};  // work() pairs with wait_for_a_round()
  std::atomic<uint64_t> rounds_ended{0};  // the same
  std::atomic<uintptr_t> thread{0};       // relaxed
  std::atomic<int> thread_id{0};          // relaxed
  std::atomic<sys::Nanos> tidy_at{0};     // 0 unless tidy() is to run
  std::atomic<Task*> current{nullptr};
  std::atomic<sys::Nanos> run_began{0};  // the same
};
PINWATCH_FORK_WIPED(State, state);

WakeUp& wake_up() {
  WakeUp* const shared = state.shared_wake_up.load();
  return shared != nullptr ? *shared : state.own_wake_up;
}

// The caller holds the lock, which this lets go of meanwhile.
void visit_unlocked(Task& task, FunctionRef<void(Task&)> visit) {
  if (task.leaving) return;
  ++task.visitors;
  state.lock.unlock();
  visit(task);
  state.lock.lock();
  --task.visitors;
  state.left.notify_all();
}

sys::Nanos run_timed(Task& task) {
  const sys::Nanos began = sys::now();
  state.run_began.store(began);
  state.current.store(&task);
  const sys::Nanos due = task.run();
  state.current.store(nullptr);
  if (const sys::Nanos now = sys::now(); now - began > kSlowRun) {
    task.slow_until.store(now + sys::kSecond);
  }
  return due;
}

// Returns when the next round is due.
sys::Nanos run_round() {
  const bool runs_all = state.wakes_all.exchange(false) || round_is_awaited();
  const sys::Nanos now = sys::now();
  sys::Nanos due = sys::kNever;
  for_each_task([&](Task& task) {
    if ((task.is_woken.load() && task.is_woken.exchange(false)) || runs_all || now >= task.due_at) {
      const InBackend in_backend;
      task.due_at = !is_exiting() || task.runs_during_exit() ? run_timed(task) : sys::kNever;
    }
    due = std::min(due, task.due_at);
  });
  const sys::Nanos tidy_at = state.tidy_at.load();
  if (tidy_at > now) return std::min(due, tidy_at);
  if (tidy_at != 0 && state.tidy_at.exchange(0) != 0) tidy.load()();
  return due;
}

void answer_tools(trace::Status& status) {
  const uint32_t asked = status.asked.load();
  if (is_exiting()) return;
  trace::Totals totals{};
  for_each_task([&](Task& task) { task.add_to(totals); });
  status.totals = totals;
  status.answered.store(asked);
}

void work() {
  state.thread.store(this_thread(), std::memory_order_relaxed);
  state.thread_id.store(sys::thread_id(), std::memory_order_relaxed);
  trace::Status* const status = trace::own_status();
  if (status != nullptr) state.shared_wake_up.store(&status->wake_up);
  make_own_heap();
  // From 2.43, glibc allocates its cache of blocks only at the first free of a block of a heap.
  std::free(state.block.exchange(nullptr));
  state.has_heap.store(true);
  while (!thread_must_end(Role::kWorker)) {
    ++state.rounds_begun;
    const sys::Nanos due = run_round();
    ++state.rounds_ended;
    if (status != nullptr && status->asked != status->answered) answer_tools(*status);
    state.urgent.wait(sys::now() + kPause);
    wake_up().wait(due);
  }
  if (status != nullptr) answer_tools(*status);  // or they would go on showing closed caches
  state.has_heap.store(false);
  state.thread.store(0, std::memory_order_relaxed);
}

// Either exit sees a thread in a backend, or that thread sees the exit. The kernel unpins the rest.
void stop() {
  state.exiting.store(true);
  sys::poll_until(100 * sys::kMillisecond, [] { return state.in_backends.load() <= 0; });
}

}  // namespace

void tidy_later() {
  if (state.tidy_at.load() != 0) return;
  state.tidy_at.store(sys::now() + 100 * sys::kMillisecond);
  wake_up().signal();
}

bool start() {
  if (state.has_heap.load()) return true;
  std::free(state.block.exchange(std::malloc(1)));
  if (!start_thread(Role::kWorker, work, wake_now)) return false;
  sys::poll_until(sys::kSecond, [] { return state.has_heap.load(); });
  std::free(state.block.exchange(nullptr));  // the worker may have taken another starter's
  return true;
}

bool is_starting() { return !state.has_heap.load(); }

void add(Task& task) {
  // A child inherits the handler, and may inherit the lock of glibc's list of those held.
  static constinit std::atomic<bool> stops_at_exit{false};
  if (!stops_at_exit.exchange(true)) std::atexit(stop);
  const std::lock_guard guard(state.lock);
  task.visitors = 0;  // a static one may have had some in the parent
  state.tasks.append(task);
}

void remove(Task& task) {
  const std::lock_guard guard(state.lock);
  task.leaving = true;
  state.left.wait(state.lock, [&] { return task.visitors == 0; });
  state.tasks.remove(task);
}

void wake(Task& task, When when) {
  if (!task.is_woken.load() && !task.is_woken.exchange(true)) wake_up().signal();
  if (when == When::kNow) state.urgent.signal();
}

void wake() {
  state.wakes_all.store(true);
  wake_up().signal();
}

void wake_now() {
  wake();
  state.urgent.signal();
}

bool is_this_thread() { return state.thread.load(std::memory_order_relaxed) == this_thread(); }

bool is_exiting() { return state.exiting.load(); }

InBackend::InBackend() { ++state.in_backends; }
InBackend::~InBackend() { --state.in_backends; }

bool is_held_up() {
  return state.current.load() != nullptr && sys::now() - state.run_began.load() > kSlowRun;
}

// The file has the number of the system call that the thread is in, and then its arguments. Unlike
// glibc's locks of malloc, a pthread mutex names its owner. Neither waits with a bitset,
// as our own locks do.
bool may_wait_for_this_thread() {
  const auto path = path_with("/proc/self/task/", state.thread_id.load(), "/syscall");
  std::array<char, 48> text{};
  sys::call(SYS_read, Descriptor::open(path.data(), O_RDONLY).get(), &text, text.size() - 1);
  char* rest = nullptr;
  if (std::strtol(text.data(), &rest, 10) != SYS_futex) return false;
  pthread_mutex_t lock{};
  sys::read_safely(lock, std::strtoul(rest, &rest, 16));
  if (std::strtol(rest, nullptr, 16) ==
      (linux_abi::kFutexWaitBitset | static_cast<int>(sys::Futex::kPrivate))) {
    return false;
  }
  const int owner = lock.__data.__owner;
  return owner <= 1 || owner == sys::thread_id() || !sys::thread_exists(owner);
}

bool is_slow(const Task& task) {
  return sys::now() < task.slow_until.load() || (state.current.load() == &task && is_held_up());
}

bool wait_for_a_round(sys::Nanos timeout, IfHeldUp if_held_up) {
  if (!thread_runs(Role::kWorker)) return false;
  const uint64_t begun = state.rounds_begun.load();
  for (uint64_t last = 0; last <= begun;) {
    if (state.awaited_round.compare_exchange_weak(last, begun + 1)) break;
  }
  wake_now();
  return is_this_thread() || sys::poll_until(timeout, [&] {
           return state.rounds_ended.load() > begun ||
                  (if_held_up == IfHeldUp::kReturn && is_held_up());
         });
}

bool round_is_awaited() { return state.awaited_round.load() >= state.rounds_begun.load(); }

void for_each_task(FunctionRef<void(Task&)> visit) {
  const std::lock_guard guard(state.lock);
  for (Task* task = state.tasks.first(); task != nullptr; task = task->link.next) {
    visit_unlocked(*task, visit);
  }
}

void for_task_with_most_idle_bytes(FunctionRef<void(Task&)> visit) {
  const std::lock_guard guard(state.lock);
  std::pair<size_t, Task*> most;
  state.tasks.for_each([&](Task& task) {
    most = std::max(most, {task.idle_bytes_in_budget(), &task});
  });
  if (most.first != 0) visit_unlocked(*most.second, visit);
}

}  // namespace pinwatch::worker
