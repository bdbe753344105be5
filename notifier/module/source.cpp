// The kernel module as an event source, and the thread that delivers its events when no other does.
#include "base/linux/module.h"

#include <poll.h>
#include <sys/mman.h>

#include <mutex>

#include "base/containers/arena.h"
#include "base/lock.h"
#include "base/threads.h"
#include "notifier/notifier.h"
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

// start() sets the first three, and they stay, because a hit may be about to read a mark.
struct State {
  const std::byte* mapping = nullptr;
  void* own_page = nullptr;            // it is watched, so that replacing it moves the counter
  bool every_pin_unshares = false;     // a long-term pin breaks copy-on-write even if it only reads
  std::atomic<uint32_t> serial{0};     // relaxed
  Lock<LockRank::kDelivery> lock;      // taken only with signals blocked
  std::atomic<uint64_t> delivered{0};  // a value of the counter; deliver() pairs with probe()
  WakeUp idle;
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
    if (event.cookie != 0) MarkingSource::report(to_change(event));
  }
  if (found == 0) state.delivered.store(until);
  return found;
}

// It needs no descriptor, and also works where MADV_DONTNEED does not, as after mlockall.
void replace_own_page() {
  sys::call(SYS_mmap, state.own_page, page_size(), PROT_NONE,
            MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
}

void read_events() {
  while (!background_threads_must_end()) {
    if (!has_module()) {
      state.idle.wait();
      continue;
    }
    // If the program has closed the descriptor, nothing would wake a poll of its number. A daemon
    // then counts on getting the lowest numbers, so ours must not be in its way at that moment.
    pollfd waiting{.fd = descriptor.get(), .events = POLLIN, .revents = 0};
    if (descriptor.still_ours()) {
      sys::call(SYS_ppoll, &waiting, 1, nullptr, nullptr, 0);
    } else {
      sys::sleep_for(100 * sys::kMillisecond);
      replace_own_page();  // the probe then opens it again, or fails
    }
    wait_for_events();
    sys::sleep_for(kPause);
  }
}

void wake_reader() {
  replace_own_page();
  state.idle.signal();
}

bool breaks_copy_on_write(Paging paging) {
  return paging == Paging::kPinnedForWriting ||
         (paging == Paging::kPinned && state.every_pin_unshares);
}

struct ModuleSource final : MarkingSource {
  constexpr ModuleSource() : MarkingSource(1) {}

  bool start(const Settings& settings) override {
    if (!settings.module || state.mapping != nullptr) return false;
    const NoSignals no_signals;  // each one would make the first watch start again
    Descriptor opened = module::open();
    if (!opened.valid()) return false;
    descriptor.keep(std::move(opened));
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
        call(PW_WATCH, &watch) >= 0 &&
        start_background_thread("pinwatch-reader", read_events, wake_reader)) {
      return true;
    }
    if (page != nullptr) unmap_private(page, page_size());
    if (mapping > 0) sys::call(SYS_munmap, mapping, PW_MAP_BYTES);
    state.mapping = nullptr;
    descriptor.close_if_ours();
    return false;
  }

  void wake() override { state.idle.signal(); }
  void drop_inherited() override { descriptor.close_if_ours(); }

  int probe() override {
    const uint64_t count = counter().load(std::memory_order_acquire);
    return state.delivered.load() >= count ? 0 : deliver(count);
  }

  int watch(Range pages, Range to_be_pinned, MarkId& id) override {
    const MarkId serial = (state.serial.fetch_add(1, std::memory_order_relaxed) % kSerials + 1)
                          << kSlotBits;
    const pw_watch_args request{pages.start, pages.end, to_be_pinned.start, to_be_pinned.end,
                                serial};
    const int slot = call(PW_WATCH, &request);
    if (slot == -EBADF) replace_own_page();  // so that the next probe fails
    if (slot < 0) return slot;
    id = serial | static_cast<MarkId>(slot);
    return 0;
  }

  int record(MarkId id, Paging paging) override {
    const pw_record_args request{slot_of(id),
                                 paging == Paging::kOnDemand ? PW_RECORD_UNMAPS_ONLY : 0};
    if (breaks_copy_on_write(paging)) {
      const pw_record_args unshared{request.slot, PW_RECORD_UNSHARED};
      // An older module does not know the flag.
      if (const int error = call(PW_RECORD, &unshared); error != -EINVAL) return error;
    }
    return call(PW_RECORD, &request);
  }

  void unwatch(MarkId id) override { call(PW_UNWATCH, slot_of(id)); }

  [[nodiscard]] Mark mark(MarkId id) const override {
    const uint8_t bits =
        reinterpret_cast<const std::atomic<uint8_t>*>(state.mapping)[PW_MARKS_OFFSET + slot_of(id)]
            .load(std::memory_order_acquire);
    if (bits == 0) return Mark::kClear;
    return (bits & PW_MARK_CHANGED) != 0 ? Mark::kChanged : Mark::kSuspect;
  }

  [[nodiscard]] const std::atomic<uint64_t>& counter() const override {
    return *reinterpret_cast<const std::atomic<uint64_t>*>(state.mapping);
  }
  [[nodiscard]] int counter_descriptor() const override { return open_descriptor(); }
  void advance_counter() override { replace_own_page(); }
};

constinit ModuleSource source;

[[gnu::constructor]] void load() { offer(source); }

}  // namespace
}  // namespace pinwatch::notifier
