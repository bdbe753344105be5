// An event as reports show it.
#pragma once

#include <algorithm>
#include <limits>
#include <string>
#include <vector>

#include "trace/format.h"

namespace pinwatch::tool {

using trace::Type;

// Members that are not known are empty, or zero.
struct Frame {
  std::string module;
  uint64_t offset = 0;
  std::string function;
  std::string file;
  int line = 0;
};

using Stack = std::vector<Frame>;

struct Event {
  Type type = Type::kMemoryChange;
  int64_t time = 0;
  std::string host;
  int rank = -1;
  int process = 0;
  int thread = 0;
  std::string cause;
  std::string source;
  Range range;
  Stack stack;
  trace::Registration registration;  // unless the type is kMemoryChange
  trace::Cost cost;
  Stack registered_at;
  Stack lost_at;
};

// A trace can hold any number, so sums stop at the largest.
template <class Number>
void add_at_most(Number& sum, Number more) {
  sum += std::min(more, std::numeric_limits<Number>::max() - sum);
}

}  // namespace pinwatch::tool
