// An event as reports show it.
#pragma once

#include <algorithm>
#include <limits>
#include <string>

#include "tools/analysis/stack.h"
#include "trace/format.h"

namespace pinwatch::tool {

using trace::Type;

struct Event : trace::Facts {
  std::string host;
  trace::Stacks<Stack> stacks;

  [[nodiscard]] std::string_view cause_name() const {
    return trace::name_of_bit(cause, trace::kCauses);
  }
  // Such as "unmapped", or "freed by cudaFree".
  [[nodiscard]] std::string cause_and_call() const {
    std::string_view name =
        (trace::has_release_stack(type) ? stacks.released_at : stacks.own).runtime_call();
    if (name.empty()) name = call.text();
    return std::string(cause_name()).append(name.empty() ? "" : " by ").append(name);
  }
};

// A trace can hold any number, so sums stop at the largest.
template <class Number>
void add_at_most(Number& sum, Number more) {
  sum += std::min(more, std::numeric_limits<Number>::max() - sum);
}

}  // namespace pinwatch::tool
