// Plays one cell of the staleness matrix, which needs a process to itself.
//
// Beside pinwatch, a plain address-keyed cache registers the same buffer. It must deliver wrong
// bytes in every cell that loses pages, which shows that the cell could catch pinwatch too.
#pragma once

#include "tools/selftest/matrix/scene.h"
#include "tools/selftest/subject.h"

namespace pinwatch::selftest {

struct Played {
  enum Outcome : uint8_t {
    kRight,
    kStaleAsListed,  // in the table of limits of docs/guarantees.md, for this process's mode
    kNothingLost,    // the plain cache did not go stale
    kNotPlayed,
    kWrong
  };
  Outcome outcome = kRight;
  std::string why;
  bool was_cached = false;
  bool may_be_cached = false;  // by the rule in docs/caching.md, in a mode that caches at all
};

// With `takes_the_risk` the cache has the flags that keep shared memory and files. An error of the
// device, of pinwatch or of the cell's own calls is thrown.
Played play(const Cell& cell, const Subject& subject, bool takes_the_risk = false);

// Whether the cell's calls succeed beside plain registrations, in a process without a cache.
bool works_without_pinwatch(const Cell& cell, loopback::Device& device);

}  // namespace pinwatch::selftest
