#pragma once

namespace pinwatch {

// The result of the first call of this lambda, which is a number or a pointer. A static variable
// would not do, because its guard is a lock. Threads that come at once each call it, and must get
// the same result. The atomics are built in, so that this works before a sanitizer has set itself
// up.
template <class Find>
auto remembered(Find find) {
  static constinit decltype(find()) value{};
  static constinit bool is_known = false;
  if (!__atomic_load_n(&is_known, __ATOMIC_ACQUIRE)) [[unlikely]] {
    __atomic_store_n(&value, find(), __ATOMIC_RELAXED);
    __atomic_store_n(&is_known, true, __ATOMIC_RELEASE);
  }
  return __atomic_load_n(&value, __ATOMIC_RELAXED);
}

}  // namespace pinwatch
