// The selftest's helpers for memory, and two ways to wait.
#pragma once

#include "tools/selftest/memory.h"

namespace pinwatch::test {

using selftest::is_mapped;
using selftest::kAnonymous;
using selftest::kKiB;
using selftest::kMiB;
using selftest::kPage;
using selftest::kReadWrite;
using selftest::map;
using selftest::map_again;
using selftest::must;
using selftest::Pages;
using selftest::raw_munmap;

// Keeps the core, so that a race can be timed to less than a sleep.
inline void spin_for(sys::Nanos time) {
  for (const sys::Nanos end = sys::now() + time; sys::now() < end;) {
  }
}

// For what another thread does in its own time. The limit is far beyond what any machine needs.
template <class Condition>
bool eventually(Condition holds) {
  return sys::poll_until(30 * sys::kSecond, holds);
}

}  // namespace pinwatch::test
