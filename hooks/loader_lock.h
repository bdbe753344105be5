// glibc does not reset the lock of its list of objects in the child of a fork. If another thread
// held it, the child hangs at its next dlopen, or at our next look at the list.
#pragma once

#include "base/scoped.h"

namespace pinwatch::hooks {

// Before the first LoaderVisit of each process. False if the list cannot be looked at.
bool prepare_loader_visits();

// Keeps fork waiting while the list is looked at.
class LoaderVisit : Immovable {
 public:
  LoaderVisit();
  ~LoaderVisit();

  // False while another thread forks.
  [[nodiscard]] bool allowed() const { return allowed_; }

 private:
  bool allowed_;
};

}  // namespace pinwatch::hooks
