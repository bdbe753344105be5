#include "base/loader_lock.h"

#include "base/loader.h"
#include "base/lock.h"
#include "base/threads.h"

namespace pinwatch {
namespace {

constinit ForkDelay visits;
constinit std::atomic<int> lock_works_in{0};  // a process id; publishes nothing

[[gnu::constructor(101)]] void load() {
  lock_works_in.store(sys::process_id());
  pthread_atfork([] { visits.before_fork(sys::kSecond); }, [] { visits.after_fork_in_parent(); },
                 [] { visits.after_fork_in_child(); });
}

void try_the_lock() {
  while_objects([](const dl_phdr_info&) { return false; });
  lock_works_in.store(sys::process_id());
}

}  // namespace

bool prepare_loader_visits() {
  if (sys::process_id() == lock_works_in.load()) return true;
  return start_background_thread("pinwatch-trial", try_the_lock) &&
         sys::poll_until(sys::kSecond, [] { return sys::process_id() == lock_works_in.load(); });
}

LoaderVisit::LoaderVisit() : allowed_(visits.enter()) {}

LoaderVisit::~LoaderVisit() { visits.leave(); }

ObjectLookups::ObjectLookups() {
  if (!object_lookups_take_a_lock()) return;
  no_signals_.emplace();
  allowed_ = visit_.emplace().allowed() && sys::process_id() == lock_works_in.load();
}

void ObjectLookups::prepare() {
  if (object_lookups_take_a_lock()) prepare_loader_visits();
}

}  // namespace pinwatch
