#include "base/checks.h"

#include <algorithm>

#include "base/linux/sys.h"

namespace pinwatch::checks {
namespace {

PINWATCH_THREAD_LOCAL ThreadState thread;

bool holds_any(LockRank first, LockRank last) {
  return std::any_of(&thread.held[static_cast<size_t>(first)],
                     &thread.held[static_cast<size_t>(last)] + 1,
                     [](uint8_t count) { return count != 0; });
}

}  // namespace

void require(bool holds, const char* rule) {
  if (holds) return;
  for (const char* part : {"pinwatch: ", rule, "\n"}) {
    sys::call(SYS_write, STDERR_FILENO, part, std::strlen(part));
  }
  std::abort();
}

void before_lock(LockRank rank, bool waits) {
  const bool for_hooks = rank == LockRank::kRegistry || rank == LockRank::kUmmunotifyDevice ||
                         rank == LockRank::kSanitizer;
  require(!thread.in_hook || (for_hooks && !waits), "a hook takes a forbidden lock");
  require(!waits || !holds_any(std::max(rank, LockRank::kRegistrations), LockRank::kLeaf),
          "locks are taken in the wrong order");
}

void count_held(LockRank rank, int change) {
  thread.held[static_cast<size_t>(rank)] += static_cast<uint8_t>(change);
}

void before_allocation() {
  require(!thread.in_hook, "a hook calls the allocator");
  require(!holds_any(LockRank::kCache, LockRank::kRegistry),
          "the allocator is called under a lock");
}

ThreadState exchange_state(ThreadState state) { return std::exchange(thread, state); }

}  // namespace pinwatch::checks
