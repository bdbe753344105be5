#include "hooks/loader_lock.h"

#include "base/sys.h"
#include "base/threads.h"
#include "hooks/loaded_object.h"

namespace pinwatch::hooks {
namespace {

// A visitor counts itself and then reads the forks. A fork does the opposite.
constinit std::atomic<int> visitors{0};
constinit std::atomic<int> forks{0};

constinit int loaded_by = 0;
constinit std::atomic<bool> got_the_lock{false};

void before_fork() {
  ++forks;
  // The visitor may be this very thread, interrupted by a signal.
  sys::poll_until(sys::kSecond, [] { return visitors.load() == 0; });
}

[[gnu::constructor]] void load() {
  loaded_by = sys::process_id();
  pthread_atfork(
      before_fork, [] { --forks; }, [] { visitors = forks = 0; });
}

void try_the_lock() {
  while_objects([](const dl_phdr_info&) { return false; });
  got_the_lock.store(true);
}

}  // namespace

bool prepare_loader_visits() {
  if (sys::process_id() == loaded_by) return true;
  got_the_lock.store(false);
  return start_background_thread("pinwatch-trial", try_the_lock) &&
         sys::poll_until(sys::kSecond, [] { return got_the_lock.load(); });
}

LoaderVisit::LoaderVisit() : allowed_((++visitors, forks.load() == 0)) {}

LoaderVisit::~LoaderVisit() { --visitors; }

}  // namespace pinwatch::hooks
