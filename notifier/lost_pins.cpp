// Older kernels take pinned pages away where nothing is unmapped: see base/linux/kernel_trials.h.
// There, mprotect and fork count as memory changes.
#include <pthread.h>

#include "notifier/hook_callbacks.h"
#include "notifier/hooked_call.h"
#include "notifier/registry.h"

namespace pinwatch::notifier {
namespace {

void invalidate(Range pages, Change::Reach reach) {
  Change change = Change::precaution(pages, PINWATCH_FROM_HOOK, reach);
  change.origin = trace::captured();
  registry.post(change);
}

void invalidate_cached(Range pages) {
  invalidate(pages, Change::Reach::kCached);
  hook_callbacks::call(&HookCallbacks::before_call);
}

// Other threads can write as soon as the kernel has made the child. So the watches are invalidated
// first, and until the fork has returned it is an in-flight unmap of everything.
void before_fork() {
  ++registry.in_flight.forks;
  if (!mode().fork_loses_pages) return;
  const SavedErrno saved;
  invalidate_cached(Range::everything());
}

void after_fork_in_parent() { --registry.in_flight.forks; }

[[gnu::constructor(104)]] void load() {
  pthread_atfork(before_fork, after_fork_in_parent, nullptr);
}

}  // namespace

void note_protection_change(Range pages, bool ends_writing) {
  if (!registry.may_watch(pages)) return;
  if (ends_writing) invalidate(pages, Change::Reach::kFollowingProtection);
  if (mode().mprotect_loses_pages) invalidate_cached(pages);
}

}  // namespace pinwatch::notifier
