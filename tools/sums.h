#pragma once

#include <algorithm>
#include <limits>

namespace pinwatch::tool {

// A trace can hold any number, so sums stop at the largest.
template <class Number>
void add_at_most(Number& sum, Number more) {
  sum += std::min(more, std::numeric_limits<Number>::max() - sum);
}

}  // namespace pinwatch::tool
