#pragma once

#include "base/range.h"

namespace pinwatch::notifier::whole_mappings {

// A call in a registered mapping would wait for the reader thread, which may not get a core. This
// unregisters the call's pages for its duration. They must stay an in-flight unmap until resume().
class Pause {
 public:
  void for_unmap(Range pages) { unregister(pages, true); }
  void for_discard(Range pages);

  [[nodiscard]] bool is_on() const { return !pages_.empty(); }
  void note_that_pages_are_gone() { pages_ = {}; }
  // The mapping has grown in place, and now has these pages.
  void note_resized(Range pages);
  void resume();

 private:
  void unregister(Range pages, bool takes);

  Range pages_;
  bool anonymous_ = false;
  bool discards_ = false;
};

}  // namespace pinwatch::notifier::whole_mappings
