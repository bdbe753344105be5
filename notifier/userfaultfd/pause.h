#pragma once

#include "base/function_ref.h"
#include "base/lock.h"
#include "base/range.h"

namespace pinwatch::notifier::whole_mappings {

// A call in a registered mapping would wait for the reader thread, which may not get a core. This
// unregisters the call's pages for its duration. They must stay an in-flight unmap until resume().
class Pause {
 public:
  void begin(Range pages, bool discards);

  [[nodiscard]] bool is_on() const { return !pages_.empty(); }
  void note_that_pages_are_gone() { pages_ = {}; }
  // The mapping has grown in place, and now has these pages.
  void note_resized(Range pages);
  void resume();

  // Whatever the record says. False if our userfaultfd cannot have the pages.
  static bool unregister_for_good(Range pages, FunctionRef<void()> before);

 private:
  static constexpr size_t kLargestBriefDiscard = size_t{32} << 20;  // it takes about 4 ms

  void unregister(Range pages, bool takes);

  Range pages_;
  bool anonymous_ = false;
  // No child may inherit a mapping that a discard has split for the moment.
  std::optional<ForkDelay> of_discard_;
};

}  // namespace pinwatch::notifier::whole_mappings
