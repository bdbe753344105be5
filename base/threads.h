#pragma once

#include <pthread.h>

#include <atomic>
#include <csignal>

namespace pinwatch {

// Starts a detached thread that takes none of the program's signals, and waits until it runs. With
// `wake` the thread can be ended and restarted: after that call, `run` checks whether it must end.
bool start_background_thread(const char* name, void (*run)(), void (*wake)() = nullptr);

bool background_threads_must_end();

// For the threads that have a `wake`. The caller must be the program's only thread.
bool end_background_threads();
void restart_background_threads();

// In the child of a fork.
void forget_background_threads();

// How many of those are running. It is never too high.
extern std::atomic<int> background_threads;

// Blocks every signal of the calling thread.
class NoSignals {
 public:
  NoSignals() {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous_);
  }
  ~NoSignals() { pthread_sigmask(SIG_SETMASK, &previous_, nullptr); }
  NoSignals(const NoSignals&) = delete;
  NoSignals& operator=(const NoSignals&) = delete;

 private:
  sigset_t previous_{};
};

// Keeps the calling thread from being cancelled halfway through our bookkeeping.
class NoCancellation {
 public:
  NoCancellation() { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &previous_); }
  ~NoCancellation() { pthread_setcancelstate(previous_, nullptr); }
  NoCancellation(const NoCancellation&) = delete;
  NoCancellation& operator=(const NoCancellation&) = delete;

 private:
  int previous_ = 0;
};

}  // namespace pinwatch
