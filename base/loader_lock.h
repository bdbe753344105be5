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

// Before the first LoaderVisit of each process. False if the list cannot be looked at. In a child
// it starts a thread, so no hook may call it.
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

// Lives around calls of object_at(), unless the caller has a LoaderVisit. It does nothing where
// those take no lock. A hook may use it.
class ObjectLookups : Immovable {
 public:
  ObjectLookups();

  // False while another thread forks, and in a child until prepare() has succeeded there.
  [[nodiscard]] bool allowed() const { return allowed_; }

  static void prepare();

 private:
  std::optional<NoSignals> no_signals_;  // a handler's hook must not meet the lock half taken
  std::optional<LoaderVisit> visit_;
  bool allowed_ = true;
};

}  // namespace pinwatch
