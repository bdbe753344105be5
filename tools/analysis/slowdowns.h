// Why lookups were slow: how often for each reason, where first, and what to change.
#pragma once

#include "tools/analysis/finding.h"

namespace pinwatch::tool {

struct Slowdown {
  std::string title;
  Stack first_at;
  std::string_view advice;
};

class Slowdowns {
 public:
  void add(trace::Reason reason, uint64_t count, const Stack& stack);

  // The commonest first. A registration that the preload passes on costs nothing if it is made only
  // once, and is left out unless `registers_again`.
  [[nodiscard]] std::vector<Slowdown> conclude(bool registers_again) const;

 private:
  struct Count {
    uint64_t count = 0;
    Stack first_at;
  };
  std::array<Count, trace::kReasons.size()> by_reason_;
};

}  // namespace pinwatch::tool
