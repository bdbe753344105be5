// Joins each remote access error with the revocation that has caused it.
#pragma once

#include <deque>

#include "tools/findings/finding.h"

namespace pinwatch::tool {

class Revocations {
 public:
  struct Revocation {
    Range range;
    int64_t time;
    uint32_t rkey;
    uint32_t cause;
    const Process* process;
    const Group* group;
  };

  struct Error {
    Event event;
    const Process* process;
    std::optional<Revocation> cause;
  };

  void add(const Revocation& revocation);
  // False if there are too many to join.
  bool add_error(const Event& event, const Process& process);

  // The errors so far, with their causes.
  const std::vector<Error>& join();
  // Whether an error may have come after its cause was dropped.
  [[nodiscard]] bool has_forgotten() const { return has_forgotten_; }

 private:
  std::deque<Revocation> revocations_;
  std::vector<Error> errors_;
  bool has_forgotten_ = false;
};

}  // namespace pinwatch::tool
