#pragma once

#include "hooks/calls.h"
#include "hooks/symbols.h"

namespace pinwatch::hooks {

// With no next definition it makes the system call itself.
template <class Function, class... Arguments>
long forward(Symbol symbol, long number, Arguments... arguments) {
  if (auto* function = next<Function>(symbol)) return sys::word(function(arguments...));
  return like_libc(sys::call(number, arguments...));
}

inline int as_int(long result) { return static_cast<int>(result); }

}  // namespace pinwatch::hooks
