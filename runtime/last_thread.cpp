#include "runtime/process_threads.h"

#include <csignal>
#include <cstdlib>

#include <pthread.h>

#include "base/sys.h"
#include "base/threads.h"

namespace pinwatch {
namespace {

enum Fact : unsigned { kMainHasEnded = 1, kWeHaveThreads = 2, kBoth = 3 };
constinit std::atomic<unsigned> facts{0};  // learn() pairs with itself
constinit sigset_t main_threads_mask{};    // published by kMainHasEnded

// A thread that a backend starts from one of ours inherits its name, so the names must agree with
// our own count. Beside a second copy of the library only the names can tell, and one copy exits.
bool only_ours_are_left() {
  const std::optional<ThreadCounts> threads = ThreadCounts::take();
  return threads && threads->program == 0 && threads->first_exiter == sys::thread_id() &&
         (threads->exiters > 1 || threads->pinwatch == background_threads.load());
}

void exit_after_the_last() {
  while (!only_ours_are_left()) sys::sleep_for(20 * sys::kMillisecond);
  // As on a thread of the program's, an exit handler may raise a signal or write to a broken pipe.
  pthread_sigmask(SIG_SETMASK, &main_threads_mask, nullptr);
  std::exit(0);
}

void learn(Fact fact) {
  if (facts.fetch_or(fact) == (kBoth & ~fact)) {
    start_background_thread(kExiterName, exit_after_the_last);
  }
}

void note_end_of_main_thread(void* /*value*/) {
  pthread_sigmask(SIG_BLOCK, nullptr, &main_threads_mask);
  learn(kMainHasEnded);
}

}  // namespace

void note_main_thread() {
  static constinit pthread_key_t key = 0;
  static constinit bool has_key = false;
  facts.store(0);
  forget_background_threads();
  has_key = has_key || pthread_key_create(&key, note_end_of_main_thread) == 0;
  if (has_key && sys::thread_id() == sys::process_id()) pthread_setspecific(key, &key);
}

void exit_with_the_last_program_thread() { learn(kWeHaveThreads); }

}  // namespace pinwatch
