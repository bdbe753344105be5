#pragma once

#include <cerrno>
#include <utility>

#include "base/export.h"
#include "cache/janitor.h"

namespace pinwatch::preload {

// While it is set, an outer call deals with a lack of locked memory, or wants none dealt with.
inline PINWATCH_THREAD_LOCAL bool outer_call_evicts = false;

class OuterCallEvicts {
 public:
  OuterCallEvicts() = default;
  ~OuterCallEvicts() { outer_call_evicts = outer_; }
  OuterCallEvicts(const OuterCallEvicts&) = delete;
  OuterCallEvicts& operator=(const OuterCallEvicts&) = delete;

  [[nodiscard]] bool is_nested() const { return outer_; }

 private:
  bool outer_ = std::exchange(outer_call_evicts, true);
};

// Makes a call of the program's that pins memory. While it lacks memory and the caches have idle
// regions, they give some up and it is made again. errno is that of the last call alone.
template <class Call, class LacksMemory>
auto until_it_fits(Call call, LacksMemory lacks_memory) {
  const OuterCallEvicts scope;
  const int previous_error = errno;
  decltype(call()) result{};
  cache::janitor::retry_with_eviction(cache::janitor::Eviction(0), [&] {
    errno = previous_error;
    result = call();
    return lacks_memory(result) && !scope.is_nested() ? -ENOMEM : 0;
  });
  return result;
}

// For a system call that is made through libc.
inline bool failed_with_enomem(long result) { return result < 0 && errno == ENOMEM; }

}  // namespace pinwatch::preload
