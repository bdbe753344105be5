#include "runtime/pin_budget.h"

#include <linux/capability.h>
#include <sys/sysinfo.h>

#include <array>
#include <mutex>

#include "base/linux/descriptor.h"
#include "base/lock.h"
#include "base/scoped.h"
#include "runtime/worker.h"

namespace pinwatch::pin_budget {
namespace {

constinit std::atomic<uint64_t> deregistrations{0};
constinit std::atomic<uint64_t> by_the_worker{0};

PINWATCH_FORK_WIPED(Lock<LockRank::kStartUp>, enforcing);

// The capability counts only in the first user namespace, whose inode number is fixed.
bool is_exempt() {
  constexpr uint64_t kFirstNamespace = 0xeffffffd;
  __user_cap_header_struct header{.version = _LINUX_CAPABILITY_VERSION_3, .pid = 0};
  std::array<__user_cap_data_struct, _LINUX_CAPABILITY_U32S_3> sets{};
  return sys::call(SYS_capget, &header, sets.data()) == 0 &&
         (sets[0].effective & (1U << CAP_IPC_LOCK)) != 0 &&
         inode_of(Descriptor::open("/proc/thread-self/ns/user", O_RDONLY).get()) == kFirstNamespace;
}

}  // namespace

constinit std::atomic<size_t> limit{SIZE_MAX};
PINWATCH_FORK_WIPED(std::atomic<size_t>, used);
PINWATCH_FORK_WIPED(std::atomic<size_t>, retired);
PINWATCH_FORK_WIPED(std::atomic<size_t>, on_gpus);

void count_deregistration() {
  ++deregistrations;
  if (worker::is_this_thread()) ++by_the_worker;
}

size_t default_bytes() {
  struct sysinfo machine {};
  sysinfo(&machine);
  return std::min<size_t>(sys::limit_of(RLIMIT_MEMLOCK) / 4 * 3,
                          machine.totalram / 4 * machine.mem_unit);
}

size_t enforced_memlock() {
  const size_t bytes = sys::limit_of(RLIMIT_MEMLOCK);
  return bytes == SIZE_MAX || is_exempt() ? SIZE_MAX : bytes;
}

// The lock keeps two threads from evicting for the same excess. A cache whose idle regions turn out
// to be leased has no idle bytes afterwards, so the next one gets its turn.
bool enforce() {
  const std::lock_guard guard(enforcing);
  const size_t before = used.load();
  for (bool has_retired = true; has_retired && is_exceeded();) {
    has_retired = false;
    worker::for_task_with_most_idle_bytes([&](worker::Task& task) {
      const size_t idle = task.idle_bytes_in_budget();
      task.retire_for_budget();
      worker::wake(task);
      has_retired = task.idle_bytes_in_budget() < idle;
    });
  }
  return used.load() < before;
}

// After one timeout, calls wait only briefly for a while.
bool wait_for_deregistrations() {
  using worker::IfHeldUp;
  static constinit std::atomic<sys::Nanos> brief_until{0};  // relaxed
  if (sys::now() < brief_until.load(std::memory_order_relaxed)) {
    return worker::wait_for_a_round(10 * sys::kMillisecond, IfHeldUp::kWait);
  }
  for (uint64_t seen = by_the_worker.load();;) {
    if (worker::wait_for_a_round(200 * sys::kMillisecond, IfHeldUp::kWait)) return true;
    if (const uint64_t before = std::exchange(seen, by_the_worker.load()); seen == before) break;
  }
  brief_until.store(sys::now() + 10 * sys::kSecond, std::memory_order_relaxed);
  return false;
}

Eviction::Eviction(size_t bytes, bool is_for_gpu, ParkedKeys parked_keys, const worker::Task* own)
    : needed_(bytes),
      next_(bytes != 0 ? bytes : size_t{256} << 10),
      parked_keys_(parked_keys),
      is_for_gpu_(is_for_gpu),
      own_(own),
      seen_(deregistrations.load()) {}

bool Eviction::may_call(worker::Task& task) const {
  return &task == own_ || task.accepts_this_thread();
}

// The caller waits for a slow backend, or for another cache's owner, only if the others have not
// made room in a few rounds.
void Eviction::unpin(bool on_gpu) const {
  for (const bool even_slow : {false, true}) {
    if (even_slow && rounds_ <= 3 && deregistrations.load() != seen_) break;
    worker::for_each_task([&](worker::Task& task) {
      if (!even_slow && (worker::is_slow(task) || !may_call(task))) return;
      may_call(task) ? task.evict_idle(next_, on_gpu) : task.request_eviction(next_, on_gpu);
    });
  }
  if (on_gpu || deregistrations.load() != seen_ || parked_keys_ == ParkedKeys::kKeep) return;
  worker::for_each_task([&](worker::Task& task) {
    if (may_call(task)) task.evict_reserves();
  });
}

bool Eviction::make_room(bool lacks_keys) {
  const CallerState caller;
  if (++rounds_ > 64 || (!is_for_gpu_ && needed_ > enforced_memlock())) return false;
  if (!is_for_gpu_ || lacks_keys) unpin(false);
  // A call of which we do not know the size may be for GPU memory too.
  if (is_for_gpu_ || (needed_ == 0 && deregistrations.load() == seen_)) unpin(true);
  next_ = std::min(next_, SIZE_MAX / 2) * 2;
  const uint64_t now = deregistrations.load();
  return std::exchange(seen_, now) != now;
}

}  // namespace pinwatch::pin_budget
