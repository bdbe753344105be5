// The kernel source: one userfaultfd for the process, and the thread that reads it.
#include "base/linux/userfaultfd.h"

#include <poll.h>

#include "base/containers/arena.h"
#include "base/linux/nvidia_hmm.h"
#include "base/threads.h"
#include "notifier/source.h"

namespace pinwatch::notifier {
namespace {

enum ReaderState : uint32_t { kStarting, kReading, kStopping, kEnded };

constinit bool has_passed = false;  // its trials, which a child need not repeat
constinit KeptDescriptor descriptor;
constinit std::atomic<uint32_t> reader{kStarting};  // read_events() pairs with start() and stop()

Change to_change(const uffd_msg& message) {
  Change change{.range = {message.arg.remove.start, message.arg.remove.end},
                .cause = PINWATCH_UNMAPPED,
                .source = PINWATCH_FROM_KERNEL,
                .certain = true};
  if (message.event == UFFD_EVENT_REMAP) {
    change.range = Range::clamped(message.arg.remap.from, message.arg.remap.len);
    change.cause = PINWATCH_MOVED;
    change.moved_to = message.arg.remap.to;
  } else if (message.event == UFFD_EVENT_REMOVE) {
    change.cause = PINWATCH_DISCARDED;
    change.certain = false;  // MADV_FREE, which keeps pinned pages, looks the same
  }
  return change;
}

// Gives the reader a descriptor table that holds only this descriptor. Programs do close all their
// descriptors, and closing the last copy of this one would silently end every registration.
bool keep_only(int number) {
  return sys::call(SYS_close_range, number + 1, UINT_MAX, linux_abi::kCloseRangeUnshare) == 0 &&
         (number == 0 || sys::call(SYS_close_range, 0, number - 1, 0) == 0);
}

void read_events() {
  const int number = descriptor.get();
  const bool isolated = keep_only(number);
  reader.store(isolated ? kReading : kEnded);
  sys::futex_wake(reader);
  if (!isolated) return;
  while (reader.load() == kReading) {
    pollfd waiting{.fd = number, .events = POLLIN, .revents = 0};
    // A poll can fail for good, as when RLIMIT_NOFILE is 0. Unmapping threads still wait for us.
    if (sys::call(SYS_ppoll, &waiting, 1, nullptr, nullptr, 0) < 0) {
      sys::sleep_for(sys::kMillisecond);
    }
    std::array<uffd_msg, 16> room{};
    Delivery delivery;  // before the read, which lets the unmapping threads go on
    for (const uffd_msg& message : userfaultfd::read(number, room)) {
      delivery.report(to_change(message));
    }
  }
  sys::call(SYS_close, number);
  reader.store(kEnded);
}

struct UserfaultfdSource final : Source {
  constexpr UserfaultfdSource() : Source(0) {}

  bool start(const Settings& settings) override {
    if (!settings.kernel || (settings.kernel_by_default && gpu_shares_page_tables())) return false;
    Descriptor opened = userfaultfd::open();
    has_passed = opened.valid() && (has_passed || userfaultfd::first_failed_trial(opened) ==
                                                      userfaultfd::Trial::kPassed);
    if (!has_passed) return false;
    descriptor.keep(std::move(opened));
    reader.store(kStarting);
    if (!start_background_thread("pinwatch-reader", read_events)) reader.store(kEnded);
    while (reader.load() == kStarting) sys::futex_wait(reader, kStarting);
    if (reader.load() != kReading) descriptor.close_if_ours();
    return reader.load() == kReading;
  }

  bool stop() override {
    void* page = map_private(page_size());
    if (page == nullptr) return false;
    const bool registered = add(Range::clamped(address_of(page), page_size())) == 0;
    if (registered) {
      reader.store(kStopping);
      descriptor.close_if_ours();
    }
    unmap_private(page, page_size());  // its event wakes the reader
    if (registered) sys::poll_until(sys::kSecond, [] { return reader.load() == kEnded; });
    return registered;
  }

  void drop_inherited() override { descriptor.close_if_ours(); }
  int add(Range pages) override { return userfaultfd::add(descriptor.get(), pages); }
  void remove(Range pages) override { userfaultfd::remove(descriptor.get(), pages); }
  int probe() override { return userfaultfd::probe(descriptor.get()); }
};

constinit UserfaultfdSource source;

[[gnu::constructor]] void load() { offer(source); }

}  // namespace
}  // namespace pinwatch::notifier
