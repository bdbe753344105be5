#include "base/threads.h"

#include <csignal>

namespace pinwatch {

constinit std::atomic<int> background_threads{0};

bool start_background_thread(const char* name, void (*run)()) {
  sigset_t all;
  sigset_t previous;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &previous);
  const auto enter = [](void* function) -> void* {
    ++background_threads;
    reinterpret_cast<void (*)()>(function)();
    --background_threads;
    return nullptr;
  };
  pthread_t thread{};
  const bool started = pthread_create(&thread, nullptr, enter, reinterpret_cast<void*>(run)) == 0;
  pthread_sigmask(SIG_SETMASK, &previous, nullptr);
  if (!started) return false;
  pthread_setname_np(thread, name);
  pthread_detach(thread);
  return true;
}

}  // namespace pinwatch
