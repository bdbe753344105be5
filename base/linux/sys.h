// System calls that go through no libc symbol. So they reach no hook, leave errno alone, are no
// cancellation points, and are safe in a signal handler. They fail with a negative errno value.
#pragma once

#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/utsname.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <climits>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <ctime>
#include <type_traits>
#include <utility>

#include "base/linux/linux_abi.h"

namespace pinwatch::sys {

inline long call6(long number, long a = 0, long b = 0, long c = 0, long d = 0, long e = 0,
                  long f = 0) {
#if defined(__x86_64__)
  register long r10 asm("r10") = d;
  register long r8 asm("r8") = e;
  register long r9 asm("r9") = f;
  asm volatile("syscall"
               : "+a"(number)
               : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9)
               : "rcx", "r11", "memory");
  return number;
#elif defined(__aarch64__)
  register long x8 asm("x8") = number;
  register long x0 asm("x0") = a;
  register long x1 asm("x1") = b;
  register long x2 asm("x2") = c;
  register long x3 asm("x3") = d;
  register long x4 asm("x4") = e;
  register long x5 asm("x5") = f;
  asm volatile("svc 0"
               : "+r"(x0)
               : "r"(x8), "r"(x1), "r"(x2), "r"(x3), "r"(x4), "r"(x5)
               : "memory");
  return x0;
#else
#error "pinwatch runs on x86-64 and AArch64"
#endif
}

// A C cast, because an argument may be a pointer or a number.
long word(auto value) { return (long)value; }

template <class... Arguments>
long call(long number, Arguments... arguments) {
  return call6(number, word(arguments)...);
}

// For the calls that return an int.
template <class... Arguments>
int status(long number, Arguments... arguments) {
  return static_cast<int>(call(number, arguments...));
}

inline int process_id() { return status(SYS_getpid); }
inline int thread_id() { return status(SYS_gettid); }
// The soft limit of a resource.
inline size_t limit_of(int resource) {
  static_assert(RLIM_INFINITY == SIZE_MAX);
  rlimit limit{};
  call(SYS_prlimit64, 0, resource, nullptr, &limit);
  return limit.rlim_cur;
}

inline bool thread_exists(int id) { return call(SYS_tgkill, process_id(), id, 0) != -ESRCH; }

// Gives -EFAULT where a load would fault.
long read_safely(auto& value, uintptr_t address) {
  const iovec to{&value, sizeof(value)};
  const std::array<uintptr_t, 2> from{address, sizeof(value)};
  return call(SYS_process_vm_readv, thread_id(), &to, 1, &from, 1, 0);
}

// Times and durations, in nanoseconds of the monotonic clock.
using Nanos = int64_t;
inline constexpr Nanos kMicrosecond = 1000;
inline constexpr Nanos kMillisecond = 1000 * kMicrosecond;
inline constexpr Nanos kSecond = 1000 * kMillisecond;
inline constexpr Nanos kNever = INT64_MAX;

// The vDSO's clock_gettime, or null. clock.cpp sets it at load.
using ReadClock = int(clockid_t, timespec*);
[[gnu::visibility("hidden")]] inline constinit ReadClock* vdso_clock = nullptr;

// Simulators and libfaketime replace libc's function, and the kernel waits by its own clock.
inline Nanos now(clockid_t clock = CLOCK_MONOTONIC) {
  timespec time{};
  if (vdso_clock == nullptr || vdso_clock(clock, &time) != 0) call(SYS_clock_gettime, clock, &time);
  return time.tv_sec * kSecond + time.tv_nsec;
}

inline timespec to_timespec(Nanos time) { return {time / kSecond, time % kSecond}; }

inline void sleep_for(Nanos duration) {
  const timespec time = to_timespec(duration);
  call(SYS_nanosleep, &time, nullptr);
}

enum class Futex : uint8_t { kShared = 0, kPrivate = linux_abi::kFutexPrivate };

// May return early. The caller checks its condition and its deadline again.
inline void futex_wait(const std::atomic<uint32_t>& value, uint32_t expected,
                       Nanos deadline = kNever, Futex kind = Futex::kPrivate) {
  const timespec time = to_timespec(deadline);
  call(SYS_futex, &value, linux_abi::kFutexWaitBitset | static_cast<int>(kind), expected,
       deadline == kNever ? nullptr : &time, nullptr, linux_abi::kFutexAnyBit);
}

inline void futex_wake(const std::atomic<uint32_t>& value, int threads = INT_MAX,
                       Futex kind = Futex::kPrivate) {
  call(SYS_futex, &value, linux_abi::kFutexWake | static_cast<int>(kind), threads);
}

// Faults a page in as a write would, and changes no byte. For private memory it returns whether the
// page is writable. The kernel looks up a shared futex in that way, and this call wakes nobody.
inline bool fault_in_for_writing(uintptr_t page) {
  return call(SYS_futex, page, linux_abi::kFutexRequeue, 0, 0, page) == 0;
}

inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#else
  asm volatile("isb");  // yield takes no time on a core that has one thread
#endif
}

// Waits up to `timeout` for a condition that another thread brings about without telling anyone.
template <class Condition>
bool poll_until(Nanos timeout, Condition holds) {
  if (holds()) return true;
  const Nanos start = now();
  for (Nanos waited = 0; waited < timeout; waited = now() - start) {
    if (waited < 50 * kMicrosecond) {
      call(SYS_sched_yield);
    } else {
      sleep_for(20 * kMicrosecond);
    }
    if (holds()) return true;
  }
  return false;
}

// Only for behaviour that cannot be tried out, and only where a wrong "no" is safe.
inline bool kernel_is_at_least(long major, long minor) {
  utsname name{};
  if (call(SYS_uname, &name) != 0) return false;
  char* rest = nullptr;
  const long running = std::strtol(name.release, &rest, 10);
  return std::pair(running, std::strtol(rest + 1, nullptr, 10)) >= std::pair(major, minor);
}

}  // namespace pinwatch::sys
