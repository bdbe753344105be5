#include "adapters/sanitizer/lock.h"

#include "base/containers/address_filter.h"
#include "base/lock.h"

namespace pinwatch::sanitizer {
namespace {

struct State {
  Lock<LockRank::kSanitizer> lock;
  Arena arena;
  uint64_t serial = 0;
  AddressFilter<64 << 10, 32768> ever_of_interest;
};
PINWATCH_FORK_WIPED(State, state);

}  // namespace

Locked::Locked(sys::Nanos timeout)
    : is_held_(!state.lock.is_held_by_this_thread() && state.lock.try_lock_for(timeout)) {}

Locked::~Locked() {
  if (is_held_) state.lock.unlock();
}

Arena& arena() { return state.arena; }
uint64_t next_serial() { return ++state.serial; }

// A range of terabytes is no buffer, but a key for the whole address space or a mistake.
void note_interest(Range bytes) {
  if (bytes.size() <= size_t{1} << 42) state.ever_of_interest.add(bytes);
}

bool may_matter(Range bytes) { return state.ever_of_interest.may_overlap(bytes); }

}  // namespace pinwatch::sanitizer
