// The libc functions that start threads, and those that our own threads could be in the way of.
#include <sched.h>

#include "hooks/calls.h"
#include "notifier/thread_stacks.h"

namespace pinwatch::hooks {

extern "C" {

PINWATCH_EXPORT int pthread_create(pthread_t* thread, const pthread_attr_t* attributes,
                                   void* (*routine)(void*), void* argument) noexcept {
  return notifier::create_thread(next<notifier::CreateThread>("pthread_create"), thread, attributes,
                                 routine, argument);
}

PINWATCH_EXPORT int thrd_create(thrd_t* thread, thrd_start_t routine, void* argument) {
  return notifier::create_c11_thread(next<decltype(thrd_create)>("thrd_create"), thread, routine,
                                     argument);
}

PINWATCH_EXPORT int unshare(int flags) noexcept {
  return as_int(
      on_unshare(flags, [&] { return forward<decltype(unshare)>("unshare", SYS_unshare, flags); }));
}

PINWATCH_EXPORT int setns(int descriptor, int kind) noexcept {
  return as_int(
      on_setns([&] { return forward<decltype(setns)>("setns", SYS_setns, descriptor, kind); }));
}

PINWATCH_EXPORT int capset(void* header, const void* sets) noexcept {
  return as_int(
      on_capset([&] { return forward<decltype(capset)>("capset", SYS_capset, header, sets); }));
}

}  // extern "C"

}  // namespace pinwatch::hooks
