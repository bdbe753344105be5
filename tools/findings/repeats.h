// Which registrations are of a buffer that was registered before, and what has happened to it
// since.
#pragma once

#include <map>
#include <unordered_map>

#include "tools/findings/finding.h"

namespace pinwatch::tool {

class Repeats {
 public:
  struct Repeat {
    const Loss* loss;  // of its pages since the last time, if one was seen
  };

  // Nothing for a buffer's first time, for one that a cache of ours has served, and for the
  // registration with which that cache takes the buffer over.
  std::optional<Repeat> add_registration(const Event& event, const Process& process);
  void add_invalidation(const Event& event, const Process& process);

 private:
  std::optional<Repeat> remember(const Event& event, const Process& process);

  std::unordered_map<uint64_t, const Loss*> buffers_;  // by a hash
  // What a cache has just registered for a call that comes next; by process and thread.
  std::map<std::pair<size_t, int>, std::optional<Repeat>> inner_;
  std::unordered_map<uint64_t, Loss> losses_;  // by call site
};

}  // namespace pinwatch::tool
