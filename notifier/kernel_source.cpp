#include "notifier/kernel_source.h"

#include <linux/close_range.h>
#include <poll.h>

#include <array>
#include <cerrno>

#include "base/sys.h"
#include "base/threads.h"
#include "notifier/companions.h"
#include "notifier/process.h"
#include "notifier/userfaultfd.h"

namespace pinwatch::notifier::kernel {
namespace {

enum Startup : uint32_t { kPending, kReading, kStopping, kEnded };

constinit KeptDescriptor descriptor;
constinit std::atomic<uint32_t> startup{kPending};

// Closing the last copy would drop every registration in silence, and programs do close all their
// descriptors. The reader must not hold any of theirs open in turn.
bool keep_only(int number) {
  return sys::call(SYS_close_range, number + 1, UINT_MAX, CLOSE_RANGE_UNSHARE) == 0 &&
         (number == 0 || sys::call(SYS_close_range, 0, number - 1, 0) == 0);
}

void drain(int number) {
  std::array<Change, 16> changes;
  // Raised first, because read() lets the releasing threads go on.
  process.gate.begin_draining();
  companions::call(&Companion::draining);
  for (Change& change : userfaultfd::read(number, changes)) {
    if (process.announcements.overlaps(change.range)) change.stage = Change::Stage::kEcho;
    process.registry.post(change, Registry::kNoPatience);
  }
  process.gate.end_draining();
}

void read_events() {
  const int number = descriptor.get();
  const bool isolated = keep_only(number);
  startup.store(isolated ? kReading : kEnded);  // pairs with the loads in start()
  sys::futex_wake(startup);
  if (!isolated) return;
  process.reader_thread.store(this_thread(), std::memory_order_relaxed);
  while (startup.load() == kReading) {
    pollfd waiting{.fd = number, .events = POLLIN, .revents = 0};
    // A poll can fail for good, as when RLIMIT_NOFILE is 0. Releasing threads still need us.
    if (sys::call(SYS_ppoll, &waiting, 1, nullptr, nullptr, 0) < 0) {
      sys::sleep_for(sys::kMillisecond);
    }
    drain(number);
  }
  process.reader_thread.store(0, std::memory_order_relaxed);
  sys::call(SYS_close, number);
  startup.store(kEnded);  // pairs with the load in stop()
}

void stop_reader() {
  void* page = map_private(page_size());
  if (page == nullptr) return;
  const bool registered = add(Range::clamped(address_of(page), page_size())) == 0;
  if (registered) {
    process.has_kernel.store(false);
    startup.store(kStopping);
    drop_descriptor();
  }
  unmap_private(page, page_size());  // its event wakes the reader
  if (registered) sys::poll_until(sys::kSecond, [] { return startup.load() == kEnded; });
}

// Without the probe no doubt can be cleared, so nothing that counted on it stays valid.
void lose() {
  if (process.has_kernel.exchange(false)) process.registry.post(Change::everything());
}

}  // namespace

void start() {
  Descriptor opened = userfaultfd::open();
  if (!opened.valid()) return;
  descriptor.keep(std::move(opened));
  startup.store(kPending);
  if (!start_background_thread("pinwatch-reader", read_events)) startup.store(kEnded);
  while (startup.load() == kPending) sys::futex_wait(startup, kPending);
  if (startup.load() == kReading) {
    process.has_kernel.store(true);
  } else {
    drop_descriptor();
  }
}

void stop() {
  if (!alive()) return;
  process.gate.raise(Gate::kAlwaysProbe);  // every hit now needs a probe, and every probe fails
  stop_reader();
}

void end() {
  if (!alive()) return;
  stop_reader();
  process.registry.post(Change::everything());
  process.registry.forget_registered_mappings();
}

bool alive() { return process.has_kernel.load(); }

void drop_descriptor() { descriptor.close_if_ours(); }

bool on_reader_thread() {
  return process.reader_thread.load(std::memory_order_relaxed) == this_thread();
}

bool probe() {
  using userfaultfd::Probe;
  if (!alive()) return false;
  Probe result = Probe::kBusy;
  sys::poll_until(kBriefWait, [&] {
    result = userfaultfd::probe(descriptor.get());
    return result != Probe::kBusy;
  });
  if (result == Probe::kLost) lose();
  return result == Probe::kQuiet;
}

int add(Range pages) { return alive() ? userfaultfd::add(descriptor.get(), pages) : -EBADF; }

void remove(Range pages) {
  if (alive() && !pages.empty()) userfaultfd::remove(descriptor.get(), pages);
}

bool remove_if_ours(Range pages) {
  if (add(pages) != 0) return false;
  remove(pages);
  return true;
}

}  // namespace pinwatch::notifier::kernel
