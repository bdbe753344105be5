#include "notifier/hooked_call.h"

#include "base/threads.h"
#include "notifier/running_sources.h"
#include "runtime/process_threads.h"

namespace pinwatch::notifier {
namespace {

// A thread is counted for a moment after it has returned.
void wait_until_left_with(int threads) {
  sys::poll_until(sys::kSecond, [&] {
    const std::optional<ThreadCounts> counts = ThreadCounts::take();
    return counts && counts->pinwatch <= threads;
  });
}

bool has_only_our_threads() {
  if (background_threads.load() == 0) return false;
  const std::optional<ThreadCounts> counts = ThreadCounts::take_when_steady();
  return counts && counts->program == 1 && counts->kernel == 0 && counts->pinwatch != 0 &&
         counts->pinwatch == background_threads.load() && sys::thread_id() == sys::process_id();
}

}  // namespace

// The event sources stop last, because the other threads may unmap watched memory as they end.
SingleThread::SingleThread() : ended_(has_only_our_threads()) {
  if (!ended_) return;
  const SavedErrno saved;
  if (!end_background_threads()) return;
  wait_until_left_with(background_threads.load());
  had_sources_ = sources::stop();
  if (had_sources_) {
    process.registry.post(Change::everything());
    const auto record = process.registry.try_lock_mappings();
    if (record) record->remove(Range::everything());
  }
  wait_until_left_with(0);
}

SingleThread::~SingleThread() {
  if (!ended_) return;
  const SavedErrno saved;
  if (had_sources_) sources::start();
  restart_background_threads();
}

void renew_threads() { const SingleThread for_a_moment; }

}  // namespace pinwatch::notifier
