// Registers memory with userfaultfd without changing the program's mappings.
//
// Registering a part of a mapping splits it. mremap then refuses the whole, huge pages at the split
// become small ones, and a child inherits the pieces. So only whole mappings are registered. A
// registered mapping in turn merges with no unregistered neighbour, so hooks register the
// neighbours that would have merged.
#pragma once

#include "notifier/mapping_info.h"

namespace pinwatch::notifier::whole_mappings {

// Changes whenever a hooked call that may have unmapped something ends. Read it before
// MappingInfo::of().
uint64_t version();

// Whether the source for host memory is one that splits mappings. If not, the next three do
// nothing.
bool in_use();
int add_to_source(Range pages);
void remove_from_source(Range pages);
// For pages that may have the program's own userfaultfd, which older kernels would let us remove.
bool remove_if_ours(Range pages);

// Registers the mappings of an inserted watch. False if the kernel refuses.
bool add(Watch& watch, Source& own, const MappingInfo& memory, uint64_t version_of_info);

// Unregisters the mappings at and beside these pages that no watch needs any more.
void remove_unwatched(Range pages);

// The rest is for hooks.

// A call in a registered mapping waits for the reader thread, which takes longer than the call.
// This unregisters the call's pages for its duration. They must stay an in-flight unmap until
// resume().
class Pause {
 public:
  void for_unmap(Range pages);
  void for_discard(Range pages);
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
};

}  // namespace pinwatch::notifier::whole_mappings
