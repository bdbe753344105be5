#pragma once

#include <pthread.h>

#include <atomic>

namespace pinwatch {

// Starts a detached thread that takes none of the program's signals, and waits until it runs.
bool start_background_thread(const char* name, void (*run)());

// How many of those are running. It is never too high.
extern std::atomic<int> background_threads;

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
