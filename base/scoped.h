// Objects that save or change some state of the calling thread, and restore it when they go.
#pragma once

#include <pthread.h>

#include <cerrno>
#include <csignal>
#include <initializer_list>

#include "base/leak_checker.h"

namespace pinwatch {

// The base of a class whose objects can be neither copied nor moved.
struct Immovable {
  Immovable() = default;
  Immovable(const Immovable&) = delete;
  Immovable& operator=(const Immovable&) = delete;
};

class SavedErrno : Immovable {
 public:
  ~SavedErrno() { errno = value_; }

 private:
  int value_ = errno;
};

// Blocks every signal of the calling thread, or those that are named.
class NoSignals : Immovable {
 public:
  NoSignals() {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous_);
  }
  NoSignals(std::initializer_list<int> signals) {
    sigset_t some;
    sigemptyset(&some);
    for (const int signal : signals) sigaddset(&some, signal);
    pthread_sigmask(SIG_BLOCK, &some, &previous_);
  }
  ~NoSignals() { pthread_sigmask(SIG_SETMASK, &previous_, nullptr); }

 private:
  sigset_t previous_{};
};

// Keeps the calling thread from being cancelled halfway through our bookkeeping.
class NoCancellation : Immovable {
 public:
  NoCancellation() { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &previous_); }
  ~NoCancellation() { pthread_setcancelstate(previous_, nullptr); }

 private:
  int previous_ = 0;
};

// Also keeps LeakSanitizer from reporting what this thread allocates meanwhile. It takes no lock.
class OurWork : NoCancellation {
 public:
  OurWork() {
    if (leak_checker::is_told()) __lsan_disable();
  }
  ~OurWork() {
    if (leak_checker::is_told()) __lsan_enable();
  }
};

// Around work that may call libc or a backend for a caller, who should notice neither.
class CallerState : OurWork {
  SavedErrno saved_;
};

}  // namespace pinwatch
