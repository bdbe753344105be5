#include "hooks/loader_lock.h"

#include "base/sys.h"
#include "base/threads.h"
#include "hooks/loaded_object.h"

namespace pinwatch::hooks {
namespace {

// A visitor counts itself and then reads the forks. A fork does the opposite.
constinit std::atomic<int> visitors{0};
constinit std::atomic<int> forks{0};

constinit std::atomic<int> lock_works_in{0};  // a process id

void before_fork() {
  ++forks;
  // The visitor may be this very thread, interrupted by a signal.
  sys::poll_until(sys::kSecond, [] { return visitors.load() == 0; });
}

[[gnu::constructor]] void load() {
  lock_works_in.store(sys::process_id());
  pthread_atfork(
      before_fork, [] { --forks; }, [] { visitors = forks = 0; });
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

LoaderVisit::LoaderVisit() : allowed_((++visitors, forks.load() == 0)) {}

LoaderVisit::~LoaderVisit() { --visitors; }

}  // namespace pinwatch::hooks
