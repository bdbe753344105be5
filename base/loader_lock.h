// The lock of the loader's list of objects. glibc does not reset it in the child of a fork. If
// another thread held it, the child hangs at its next dlopen, or at our next look at the list.
#pragma once

#include <link.h>

#include <optional>

#include "base/scoped.h"

namespace pinwatch {

// In the order of loading, until `visit` returns false. Meanwhile none is added or unmapped. The
// caller must have a LoaderVisit.
template <class Visit>
void while_objects(Visit visit) {
  dl_iterate_phdr([](dl_phdr_info* info, size_t,
                     void* context) { return (*static_cast<Visit*>(context))(*info) ? 0 : 1; },
                  &visit);
}

// False in a child that has inherited the lock held, where no LoaderVisit will ever be allowed.
bool loader_list_can_be_locked();

// Holds the lock, and keeps fork waiting, while the list is looked at. It waits only briefly,
// because the holder may be a callback of dl_iterate_phdr that wants a lock of our caller's.
class LoaderVisit : Immovable {
 public:
  LoaderVisit();
  ~LoaderVisit();

  // False while another thread forks, or keeps the lock.
  [[nodiscard]] bool allowed() const { return allowed_; }

 private:
  bool allowed_;
};

// Lives around calls of object_at(), unless the caller has a LoaderVisit. It does nothing where
// those take no lock. A hook may use it.
class ObjectLookups : Immovable {
 public:
  ObjectLookups();

  [[nodiscard]] bool allowed() const { return allowed_; }

 private:
  std::optional<NoSignals> no_signals_;  // a handler's hook must not meet the lock half taken
  std::optional<LoaderVisit> visit_;
  bool allowed_ = true;
};

}  // namespace pinwatch
