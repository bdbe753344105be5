// Why lookups were slow: how often for each reason, where first, and what to change.
#pragma once

#include "tools/findings/finding.h"

namespace pinwatch::tool {

struct Slowdown {
  std::string title;
  Stack first_at;
  std::string advice;
};

class Slowdowns {
 public:
  // What the processes use, so that the advice leaves out the rest.
  struct Uses {
    bool own_cache = false;
    bool preloads_cache = false;
    bool gpu = false;
  };
  Uses uses;

  void note_use(const Event& event);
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
