#include "notifier/single_thread.h"

#include "base/saved_errno.h"
#include "base/sys.h"
#include "base/threads.h"
#include "notifier/kernel_source.h"
#include "notifier/thread_census.h"

namespace pinwatch::notifier {
namespace {

// A thread is counted for a moment after it has returned.
void wait_until_left_with(int threads) {
  sys::poll_until(sys::kSecond, [&] {
    const std::optional<ThreadCensus> census = ThreadCensus::take();
    return census && census->pinwatch <= threads;
  });
}

bool has_only_our_threads() {
  if (background_threads.load() == 0) return false;
  std::optional<ThreadCensus> census;
  sys::poll_until(10 * sys::kMillisecond,
                  [&] { return (census = ThreadCensus::take()).has_value(); });
  return census && census->program == 1 && census->kernel == 0 && census->pinwatch != 0 &&
         census->pinwatch == background_threads.load() && sys::thread_id() == sys::process_id();
}

}  // namespace

// The reader ends last: the others may unmap watched memory as they end.
SingleThread::SingleThread() : ended_(has_only_our_threads()), had_reader_(kernel::alive()) {
  if (!ended_) return;
  const SavedErrno saved;
  if (!end_background_threads()) return;
  wait_until_left_with(background_threads.load());
  kernel::end();
  wait_until_left_with(0);
}

SingleThread::~SingleThread() {
  if (!ended_) return;
  const SavedErrno saved;
  if (had_reader_ && !kernel::alive()) kernel::start();
  restart_background_threads();
}

void renew_threads() { const SingleThread for_a_moment; }

}  // namespace pinwatch::notifier
