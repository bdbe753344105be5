#pragma once

#include <rapidcheck.h>

namespace pinwatch::test {

// Inside a property. It does not grow with RapidCheck's size, but it does shrink.
inline size_t below(size_t limit) {
  return *rc::gen::resize(100, rc::gen::inRange<size_t>(0, limit));
}

}  // namespace pinwatch::test
