#pragma once

#include "base/range.h"

namespace pinwatch::notifier::whole_mappings {

// A call in a registered mapping waits for the reader thread, which takes longer than the call.
// This unregisters the call's pages for its duration. They must stay an in-flight unmap until
// resume().
class Pause {
 public:
  void for_unmap(Range pages);
  // The pages of an allocator may stay unregistered after resume(). See upkeep.h.
  void for_discard(Range pages, bool by_allocator);
  // mremap needs its pages to be registered all or not at all, and moves several mappings at once
  // only if none is.
  void for_remap(Range pages, bool to_fixed_address);

  [[nodiscard]] bool is_on() const { return !pages_.empty(); }
  void note_that_pages_are_gone() { pages_ = {}; }
  void resume();

 private:
  Range pages_;
  bool anonymous_ = false;
  bool discards_ = false;
  bool may_stay_ = false;
};

}  // namespace pinwatch::notifier::whole_mappings
