// Remembers the remote keys that have stopped working, so that a late peer's cannot reach new
// memory.
#pragma once

#include <optional>

#include "base/linux/sys.h"

namespace pinwatch::cache {

// A view of the process's one table. Any thread may use it, but no hook.
//
// A key is an index of the driver's and one byte below it. The table has a bit for each byte, so a
// window's 256 keys cost no more than one. A key may therefore be held for up to twice the time.
class Quarantine {
 public:
  // Those of one domain share their keys. Null stands for a domain that nobody else has.
  Quarantine(const void* domain, sys::Nanos duration);

  [[nodiscard]] sys::Nanos duration() const { return duration_; }

  void add(uint32_t key) const;
  [[nodiscard]] bool holds(uint32_t key) const { return !first_free(key, 1); }

  // Tries `count` keys of one index, from `key` upwards and round.
  [[nodiscard]] std::optional<uint32_t> first_free(uint32_t key, uint32_t count) const;

  static uint32_t after(uint32_t key) { return (key & ~0xffU) | ((key + 1) & 0xffU); }

 private:
  uintptr_t domain_;
  sys::Nanos duration_;
};

}  // namespace pinwatch::cache
