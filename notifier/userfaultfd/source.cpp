// The kernel source: one userfaultfd for the process, and the thread that reads it.
#include "base/linux/userfaultfd.h"

#include <poll.h>

#include "base/containers/arena.h"
#include "base/linux/nvidia.h"
#include "base/threads.h"
#include "notifier/registry.h"
#include "notifier/userfaultfd/record.h"
#include "notifier/userfaultfd/whole_mappings.h"
#include "trace/trace.h"

namespace pinwatch::notifier {
namespace {

using whole_mappings::descriptor;
using whole_mappings::record;

constinit bool has_passed = false;              // its trials, which a child need not repeat
constinit void* own_page = nullptr;             // it is registered, and its unmap ends the reader
constinit std::atomic<bool> is_reading{false};  // read_events() pairs with start()

// The event that is being delivered. The read lets the unmapping thread go on, which may then take
// the reader's core. So hits look at what the kernel has written here, and wait only if that is for
// their pages. Whichever bytes have arrived, the range that they see has all of the real one.
alignas(uint64_t) constinit uffd_msg event{};

// The start and the end of an unmap or a discard. The struct is declared as packed.
uint64_t* bounds_of_event() {
  return pointer_to<uint64_t>(address_of(&event) + offsetof(uffd_msg, arg));
}

void clear_event() {
  __atomic_store_n(&event.event, 0, __ATOMIC_RELEASE);
  __atomic_store_n(bounds_of_event(), 0, __ATOMIC_RELEASE);
  __atomic_store_n(bounds_of_event() + 1, UINT64_MAX, __ATOMIC_RELEASE);
}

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
  if (!keep_only(number)) return;
  is_reading.store(true);
  for (bool must_end = false; !must_end;) {
    pollfd waiting{.fd = number, .events = POLLIN, .revents = 0};
    // A poll can fail for good, as when RLIMIT_NOFILE is 0. Unmapping threads still wait for us.
    if (sys::call(SYS_ppoll, &waiting, 1, nullptr, nullptr, 0) < 0) {
      sys::sleep_for(sys::kMillisecond);
    }
    clear_event();
    Delivery delivery;  // before the read, which lets the unmapping threads go on
    for (const uffd_msg& message : userfaultfd::read(number, {&event, 1})) {
      const Change change = to_change(message);
      const bool is_own = change.range.start == address_of(own_page);
      must_end |= is_own;
      if (!is_own) delivery.report(change);
    }
  }
  sys::call(SYS_close, number);
}

// A fork copies the descriptors before the memory, and a child must know of each that it has.
void open_descriptor() {
  const NoFork no_fork;
  descriptor.keep(userfaultfd::open());
}

void close_descriptor() {
  const NoFork no_fork;
  descriptor.close_if_ours();
}

void unmap_own_page() { unmap_private(own_page, page_size()); }

// A moved mapping stays registered. The kernel then reports its old place as unmapped.
void record_event(const Change& change) {
  if (change.cause == PINWATCH_UNMAPPED) record.remove(change.range);
  if (change.cause != PINWATCH_MOVED) return;
  record.add(change.range.rebased(change.range.start, change.moved_to),
             record.anonymous.overlaps(change.range));
}

// Empties the record. Returns whether it had anything.
bool unregister_all() {
  bool had_any = false;
  whole_mappings::for_each_registered_part(Range::everything(), true, [&](Range part, bool) {
    had_any = true;
    const Range mappings = part.hull(mappings_of(part));
    if (descriptor.still_ours() && userfaultfd::add(descriptor.get(), mappings) == 0) {
      userfaultfd::remove(descriptor.get(), mappings);
    }
  });
  return had_any;
}

trace::Reason reason_for_probe() {
  if (holds(kStrict)) return trace::Reason::kStrict;
  return mode().hooks ? trace::Reason::kRawUnmap : trace::Reason::kHooksNotTrusted;
}

class UserfaultfdSource final : public Source {
  bool start(const Settings& settings) override {
    if (!settings.kernel || (settings.kernel_by_default && gpu_shares_page_tables())) return false;
    if (thread_runs(Role::kReader)) return false;  // the last one could not be ended
    open_descriptor();
    has_passed = has_passed ||
                 userfaultfd::first_failed_trial(descriptor.get()) == userfaultfd::Trial::kPassed;
    own_page = has_passed && descriptor.get() >= 0 ? map_private(page_size()) : nullptr;
    if (own_page == nullptr) {
      close_descriptor();
      return false;
    }
    whole_mappings::owner = this;
    registry.note_kernel_event = record_event;
    const Range page = Range::clamped(address_of(own_page), page_size());
    is_reading.store(false);
    if (userfaultfd::add(descriptor.get(), page) == 0) {
      start_thread(Role::kReader, read_events, unmap_own_page);
    }
    sys::poll_until(sys::kNever, [] { return is_reading.load() || !thread_runs(Role::kReader); });
    if (is_reading.load()) return true;
    userfaultfd::remove(descriptor.get(), page);
    close_descriptor();
    unmap_own_page();
    return false;
  }

  // The source no longer runs, so only hooks that are under way can still use the descriptor. A
  // child may have a copy of that, and an unmap of what stayed registered would then wait for ever.
  // A mapping that moves meanwhile comes back into the record with the event of its move.
  void stop() override {
    if (!thread_runs(Role::kReader)) return;
    sys::poll_until(100 * sys::kMillisecond,
                    [] { return !registry.in_flight.overlaps(Range::everything()); });
    while (unregister_all()) {
      sys::poll_until(sys::kSecond, [this] { return probe() != -EAGAIN; });
      sources::wait_for_reported_changes();
    }
    close_descriptor();
    end_thread(Role::kReader);
    unregister_all();  // what has moved after the program closed the descriptor
  }

  void drop_inherited() override { descriptor.close_if_ours(); }
  int probe() override { return userfaultfd::probe(descriptor.get()); }

  // Where nothing is registered, an earlier event can come only after a raw mremap.
  bool may_report(Range pages) override {
    if (!record.all.may_touch(pages)) return false;
    const std::lock_guard guard(registry);
    return record.all.overlaps(pages);
  }

  bool may_be_delivering(Range pages) override {
    const uint8_t type = __atomic_load_n(&event.event, __ATOMIC_ACQUIRE);
    return (type != UFFD_EVENT_UNMAP && type != UFFD_EVENT_REMOVE) ||
           pages.overlaps({__atomic_load_n(bounds_of_event(), __ATOMIC_ACQUIRE),
                           __atomic_load_n(bounds_of_event() + 1, __ATOMIC_ACQUIRE)});
  }

  int subscribe(Watch& watch, const Subscription& subscription) override {
    const int error = whole_mappings::add(watch.range().pages(), subscription);
    if (error == 0) watch.set_source(this);
    return error;
  }

  void unsubscribe(Watch& watch) override {
    if (!record.all.may_touch(watch.range())) return;
    const std::lock_guard guard(registry);
    whole_mappings::remove_later(watch.range().pages());
  }

  bool still_valid(Watch& watch, Range /*part*/) override {
    if (!mode().always_probes) return true;
    trace::slowdown(reason_for_probe());
    if (!sources::probe(*this)) return false;
    sources::wait_for_reported_changes(watch.range());
    return watch.valid();
  }
};

constinit UserfaultfdSource source;

[[gnu::constructor(102)]] void load() { sources::offer(source); }

}  // namespace
}  // namespace pinwatch::notifier
