// What a registration, a window's bind and a hit cost. No verdict depends on a time.
#pragma once

#include "base/range.h"
#include "tools/selftest/result.h"
#include "tools/selftest/subject.h"

namespace pinwatch::selftest {

struct Timed {
  using Step = std::function<void()>;

  std::vector<size_t> sizes;
  std::function<std::shared_ptr<void>(size_t bytes)> allocate;
  std::function<Cache()> open_cache;
  // Either may be empty. The second returns what binds a window to the bytes and takes it back.
  std::function<void(Range)> register_and_deregister{};
  std::function<Step(Range)> prepare_bind{};
};

Timed on_host_memory(const Subject& subject);

Result measure_times(const Timed& timed);

}  // namespace pinwatch::selftest
