// The loader's list of objects, and its lock. glibc does not reset that in the child of a fork. If
// another thread held it, the child hangs at its next dlopen, or at our next look at the list.
#pragma once

#include <link.h>

#include <atomic>
#include <optional>

#include "base/lock.h"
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

// Holds the lock, and keeps fork waiting, while the list is looked at. Its wait has a limit,
// because the holder may be a callback of dl_iterate_phdr that wants a lock of our caller's.
class LoaderVisit : Immovable {
 public:
  // `patience` is how long to wait for a fork that has begun, and lengthens the wait for the lock.
  explicit LoaderVisit(sys::Nanos patience = 0);
  ~LoaderVisit();

  // False while another thread forks, or keeps the lock.
  [[nodiscard]] bool allowed() const { return allowed_; }

 private:
  ForkDelay delay_;
  bool allowed_;
};

// For a caller that must walk the list's links, whatever happens. If it cannot have the lock, the
// holder is as a rule a callback of dl_iterate_phdr, which keeps the list as it is too.
class StableList : Immovable {
 public:
  StableList();

  [[nodiscard]] bool is_locked() const { return visit_.allowed(); }

 private:
  LoaderVisit visit_;
};

// Whether the object was opened with RTLD_GLOBAL, or loaded with the program. It says no if the
// loader's variables are not as expected.
bool is_in_global_scope(const link_map& object);

// The loader's own counts of the objects that it has ever loaded and of those that it has now, or
// null if they were not found.
[[gnu::visibility("hidden")]] inline constinit const uint64_t* objects_ever = nullptr;
[[gnu::visibility("hidden")]] inline constinit const unsigned* objects_now = nullptr;

// Takes no lock. The count is never zero, and differs after each load and each unload.
inline uint64_t count_loads() {
  static constinit std::atomic<uint64_t> always_new{UINT64_MAX};  // relaxed
  if (objects_ever == nullptr || objects_now == nullptr) return --always_new;
  return __atomic_load_n(objects_ever, __ATOMIC_RELAXED) << 32 |
         __atomic_load_n(objects_now, __ATOMIC_RELAXED);
}

// Lives around calls of object_at(), unless the caller has a LoaderVisit. It does nothing where
// those take no lock. A hook may use it.
class ObjectLookups : Immovable {
 public:
  // libunwind takes the lock with any glibc.
  explicit ObjectLookups(bool by_libunwind = false, sys::Nanos patience = 0);

  [[nodiscard]] bool allowed() const { return allowed_; }

 private:
  std::optional<NoSignals> no_signals_;  // a handler's hook must not meet the lock half taken
  std::optional<LoaderVisit> visit_;
  bool allowed_ = true;
};

}  // namespace pinwatch
