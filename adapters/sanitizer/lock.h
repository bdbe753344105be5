// One lock guards all that the sanitizer knows: keys, transfers, queues and the quarantine. Its
// holder makes no call that can reach a hook, and does not unwind.
#pragma once

#include "base/containers/arena.h"
#include "base/export.h"
#include "base/linux/sys.h"
#include "base/scoped.h"

namespace pinwatch::sanitizer {

class Locked : Immovable {
 public:
  // A hook gives a timeout, because the holder may be a thread that is suspended.
  PINWATCH_EXPORT explicit Locked(sys::Nanos timeout = sys::kNever);
  PINWATCH_EXPORT ~Locked();

  // False after the timeout, and in a signal handler that has interrupted the holder.
  explicit operator bool() const { return is_held_; }

 private:
  bool is_held_;
};

inline constexpr sys::Nanos kHookTimeout = 200 * sys::kMillisecond;

// These three need the lock.
Arena& arena();
// Gives ever higher numbers, from 1.
uint64_t next_serial();
// From now on, may_matter() is true of these bytes.
void note_interest(Range bytes);

// Lets nearly every free and unmap pass without the lock.
bool may_matter(Range bytes);

}  // namespace pinwatch::sanitizer
