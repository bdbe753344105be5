// The kernel module as an event source. It sees every loss of a page before the address can be used
// again, and shows that in a mark that a hit can read. Its probe delivers the events itself, so
// nothing waits for its thread, which only delivers them when no other thread does.
#include "base/linux/module.h"

#include <poll.h>
#include <sys/mman.h>

#include <mutex>

#include "base/containers/arena.h"
#include "base/lock.h"
#include "base/threads.h"
#include "notifier/module/counter.h"
#include "notifier/registry.h"
#include "notifier/source.h"

namespace pinwatch::notifier {
namespace {

// An id is a slot below a serial number. The number keeps an event that is being delivered from
// the slot's next watch. It can be short, since arm() first waits for such an event.
constexpr uint32_t kSlotBits = 20;
constexpr uint32_t kSerials = (uint32_t{1} << (32 - kSlotBits)) - 1;
static_assert(PW_SLOTS <= 1 << kSlotBits);

constexpr uint32_t slot_of(MarkId id) { return id % (1 << kSlotBits); }

// So that many unmaps share one wake-up of the reader.
constexpr sys::Nanos kPause = sys::kMillisecond;

constinit KeptDescriptor descriptor;

// open() sets the first three, and they stay, because a hit may be about to read a mark.
struct State {
  const std::byte* mapping = nullptr;
  void* own_page = nullptr;            // it is watched, so that replacing it moves the counter
  bool every_pin_unshares = false;     // a long-term pin breaks copy-on-write even if it only reads
  std::atomic<uint32_t> serial{0};     // relaxed
  Lock<LockRank::kDelivery> lock;      // taken only with signals blocked
  std::atomic<uint64_t> delivered{0};  // a value of the counter; deliver() pairs with probe()
};
PINWATCH_FORK_WIPED(State, state);

// The program may have closed it. Two threads may then both open it again, which is harmless.
// Returns -1 if it is gone for good.
int open_descriptor() {
  if (descriptor.still_ours()) return descriptor.get();
  const Descriptor fresh = module::open();
  Descriptor again(sys::status(SYS_ioctl, fresh.get(), PW_REOPEN, state.mapping));
  if (!again.valid()) return -1;
  descriptor.keep(std::move(again));
  return descriptor.get();
}

template <class Argument>
int call(unsigned long command, Argument argument) {
  return sys::status(SYS_ioctl, open_descriptor(), command, argument);
}

Change to_change(const pw_next_args& event) {
  return {.range = {event.start, event.end},
          .cause = event.verdict == PW_UNMAPPED ? PINWATCH_UNMAPPED : PINWATCH_DISCARDED,
          .source = PINWATCH_FROM_KERNEL,
          .certain = event.verdict != PW_MAYBE_LOST,
          .only_for = static_cast<MarkId>(event.cookie) | event.slot};
}

// Later events can wait, or a stream of them would keep the caller here.
int deliver(uint64_t until) {
  const NoSignals no_signals;
  const std::lock_guard guard(state.lock);
  if (state.delivered.load() >= until) return 0;
  pw_next_args event{};
  event.until = until;
  int found = 0;
  while ((found = call(PW_NEXT, &event)) > 0) {
    if (event.cookie != 0) sources::report(to_change(event));
  }
  if (found == 0) state.delivered.store(until);
  return found;
}

// An mmap needs no descriptor, and also works where MADV_DONTNEED does not, as after mlockall.
void replace_own_page() {
  sys::call(SYS_mmap, state.own_page, page_size(), PROT_NONE,
            MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
}

// A mark is set before the counter moves, and both loads acquire. The marks of a source that is
// lost can still be read.
uint8_t mark_of(MarkId id) {
  return reinterpret_cast<const std::atomic<uint8_t>*>(state.mapping)[PW_MARKS_OFFSET + slot_of(id)]
      .load(std::memory_order_acquire);
}
const std::atomic<uint64_t>& counter() {
  return *reinterpret_cast<const std::atomic<uint64_t>*>(state.mapping);
}

void deliver_all() {
  if (Source* const module = sources::running()) sources::probe(*module);
  sources::wait_for_reported_changes();
}

void read_events() {
  while (!thread_must_end(Role::kReader) && mode().module) {
    // If the program has closed the descriptor, nothing would wake a poll of its number. A daemon
    // then counts on getting the lowest numbers, so ours must not be in its way at that moment.
    pollfd waiting{.fd = descriptor.get(), .events = POLLIN, .revents = 0};
    if (descriptor.still_ours()) {
      sys::call(SYS_ppoll, &waiting, 1, nullptr, nullptr, 0);
    } else {
      sys::sleep_for(100 * sys::kMillisecond);
      replace_own_page();  // the probe then opens it again, or fails
    }
    deliver_all();
    sys::sleep_for(kPause);
  }
}

bool breaks_copy_on_write(Paging paging) {
  return paging == Paging::kPinnedForWriting ||
         (paging == Paging::kPinned && state.every_pin_unshares);
}

class ModuleSource final : public Source {
  static bool open() {
    const NoFork no_fork;  // also, each signal would make the first watch start again
    descriptor.keep(module::open());
    if (descriptor.get() < 0) return false;
    const long mapping =
        sys::call(SYS_mmap, nullptr, PW_MAP_BYTES, PROT_READ, MAP_SHARED, descriptor.get(), 0);
    void* const page = mapping > 0 ? map_private(page_size()) : nullptr;
    const uintptr_t own = address_of(page);
    const pw_watch_args watch{own, own + page_size(), 0, 0, 0};
    state.mapping = pointer_to<std::byte>(static_cast<uintptr_t>(mapping));
    state.own_page = page;
    state.every_pin_unshares = sys::kernel_is_at_least(6, 2);
    // A child that kept the mapping would keep its parent's watches in the kernel.
    if (page != nullptr && sys::call(SYS_madvise, mapping, PW_MAP_BYTES, MADV_DONTFORK) == 0 &&
        call(PW_WATCH, &watch) >= 0) {
      observe(kModule | kHadModule);
      slow_path.follow(counter());
      return true;
    }
    if (page != nullptr) unmap_private(page, page_size());
    if (mapping > 0) sys::call(SYS_munmap, mapping, PW_MAP_BYTES);
    state.mapping = nullptr;
    descriptor.close_if_ours();
    return false;
  }

  // The descriptor and the mapping stay after stop(). Without the thread, the events wait for the
  // next call into the library.
  bool start(const Settings& settings) override {
    if (!settings.module || !(state.mapping != nullptr ? mode().module : open())) return false;
    start_thread(Role::kReader, read_events, replace_own_page);
    return true;
  }
  void stop() override { end_thread(Role::kReader); }
  void drop_inherited() override { descriptor.close_if_ours(); }

  int probe() override {
    const uint64_t count = counter().load(std::memory_order_acquire);
    return state.delivered.load() >= count ? 0 : deliver(count);
  }

  int subscribe(Watch& watch, const Subscription& subscription) override {
    const int error =
        add(watch, subscription.registers_next ? subscription.callers_pages : Range{});
    if (error == 0 && !subscription.registers_next) note_registered(watch, Paging::kPinned);
    return error;
  }

  // Until note_registered(), the calling thread's page faults in `to_be_pinned` are no changes. The
  // module refuses a watch at its limit.
  int add(Watch& watch, Range to_be_pinned) {
    const Range pages = watch.range().pages();
    const MarkId serial = (state.serial.fetch_add(1, std::memory_order_relaxed) % kSerials + 1)
                          << kSlotBits;
    const pw_watch_args request{pages.start, pages.end, to_be_pinned.start, to_be_pinned.end,
                                serial};
    const int slot = call(PW_WATCH, &request);
    if (slot == -EBADF) replace_own_page();  // so that the next probe fails
    if (slot < 0) return slot;
    const MarkId id = serial | static_cast<MarkId>(slot);
    {
      const std::lock_guard guard(registry);
      watch.set_source(this, id);
    }
    // A report that was delivered before the registry knew the id has reached no watch.
    if ((mark_of(id) & PW_MARK_CHANGED) != 0) {
      sources::report({.range = pages,
                       .cause = PINWATCH_DISCARDED,
                       .source = PINWATCH_FROM_KERNEL,
                       .only_for = id});
    }
    return 0;
  }

  void note_registered(Watch& watch, Paging paging) override {
    const uint32_t slot = slot_of(watch.mark_id());
    const pw_record_args unshared{slot, PW_RECORD_UNSHARED};
    const pw_record_args plain{slot, paging == Paging::kOnDemand ? PW_RECORD_UNMAPS_ONLY : 0};
    // An older module does not know the first flag.
    if (!breaks_copy_on_write(paging) || call(PW_RECORD, &unshared) == -EINVAL) {
      call(PW_RECORD, &plain);
    }
    if (mark_of(watch.mark_id()) != 0) deliver_all();
  }

  // The module ignores the page faults only of the thread that made a watch, so this one makes
  // another. The first sees each unmap until the second is in its place.
  bool prepare_to_pin(Watch& watch) override {
    const MarkId first = watch.mark_id();
    if (add(watch, watch.range().pages()) != 0) return false;
    const bool is_intact = mark_of(first) == 0;
    call(PW_UNWATCH, slot_of(first));
    return is_intact;
  }

  void unsubscribe(Watch& watch) override {
    if (watch.source() == this && mode().module) call(PW_UNWATCH, slot_of(watch.mark_id()));
  }

  // A mark that is pending again afterwards is so for an event that came during this call, unless
  // the module is lost. The thread that has noticed that may not have invalidated the watches yet.
  bool still_valid(Watch& watch, Range /*part*/) override {
    if (mark_of(watch.mark_id()) == 0) return true;
    deliver_all();
    return mode().module && (mark_of(watch.mark_id()) & PW_MARK_CHANGED) == 0 && watch.valid();
  }
};

constinit ModuleSource source;

[[gnu::constructor(103)]] void load() { sources::offer(source); }

}  // namespace

EventCounter event_counter() {
  return mode().module ? EventCounter{&counter(), open_descriptor()} : EventCounter{};
}

void advance_event_counter() { replace_own_page(); }

}  // namespace pinwatch::notifier
