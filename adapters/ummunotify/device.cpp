#include "adapters/ummunotify/device.h"

#include <pinwatch/ummunotify.h>
#include <poll.h>
#include <sys/mman.h>

#include <csignal>
#include <cstring>
#include <mutex>
#include <span>

#include "base/containers/handoff_stack.h"
#include "base/containers/index.h"
#include "base/linux/descriptor.h"
#include "base/lock.h"
#include "base/scoped.h"
#include "notifier/module/counter.h"
#include "notifier/notifier.h"
#include "runtime/worker.h"

namespace pinwatch::ummunotify {
namespace {

bool has_module() { return notifier::event_counter().value != nullptr; }

// A hook or an event source changes it under the registry's lock, which a SIGIO handler cannot take
// to read it. So they share only atomics.
class Region final : public notifier::Watch, public IntervalNode<Region> {
 public:
  void start(Device& device, Range range, uint64_t cookie);
  ummunotify_event take_event();
  [[nodiscard]] bool has_event() const { return pending_.load() != kNone; }
  [[nodiscard]] uint64_t cookie() const { return cookie_; }

  Region* next_in_stack = nullptr;
  ListLink<Region> link;

 private:
  enum Pending : uint8_t { kNone, kOneChange, kMore };

  bool changed(const notifier::Change& change, bool first) override;
  [[nodiscard]] trace::Registration describe() const override { return {.range = range()}; }

  uint64_t cookie_ = 0;
  std::atomic<Pending> pending_{kNone};  // changed() pairs with take_event(), for `hint_`
  Range hint_;                           // written only while no event is pending
};

}  // namespace

struct Device {
  KeptDescriptor of_the_program;
  HandoffStack<Region> changed;
  std::atomic<bool> expects_event{false};
  // The page stays mapped for the next device here, since a source may be about to write to it.
  std::atomic<std::atomic<uint64_t>*> counter{nullptr};  // prepare_counter() pairs with changed()

  // With the module, the client maps its counter instead, which the kernel moves in time.
  std::atomic<const std::atomic<uint64_t>*> modules_counter{nullptr};  // pairs with the same

  Lock<LockRank::kUmmunotifyDevice> lock;  // taken only with signals blocked
  KeptDescriptor counter_file;
  KeptDescriptor reading_end;
  KeptDescriptor writing_end;
  bool is_readable = false;
  bool owes_last = false;
  uint64_t counter_told = 0;
  Arena arena;
  Pool<Region> pool{};
  Index<Region> regions;
  List<Region, &Region::link> unread;
};

namespace {

struct State {
  std::atomic<size_t> used{0};  // open() pairs with devices()
  std::array<Device, 64> devices;
  Lock<LockRank::kHandle> opening;
  std::atomic<int> process{
      0};  // relaxed; the child of a vfork shares all this, but not the descriptors
};
PINWATCH_FORK_WIPED(State, state);

std::span<Device> devices() { return std::span(state.devices).first(state.used.load()); }

void Region::start(Device& device, Range range, uint64_t cookie) {
  set_owner(&device);
  cookie_ = cookie;
  pending_.store(kNone);
  // As with the original driver, the memory need not be mapped. userfaultfd then misses its end.
  do {
    notifier::disarm(*this);
    notifier::arm(*this, range, range);
  } while (!publish());
}

bool Region::changed(const notifier::Change& change, bool first) {
  using Stage = notifier::Change::Stage;
  auto& device = *static_cast<Device*>(owner());
  const bool from_module = change.only_for != notifier::kNoMark;
  if (!from_module && (change.stage == Stage::kAfter || change.stage == Stage::kDuplicate)) {
    return false;
  }
  // The module will report it too, and once is enough. The pipe must be readable before that.
  if (!from_module && !change.is_a_precaution() && has_module()) {
    device.expects_event.store(true);
    worker::wake();
    return first;
  }
  Pending unread = kOneChange;
  if (!pending_.compare_exchange_strong(unread, kMore) && unread == kNone) {
    hint_ = change.range.intersection(range());
    pending_.store(kOneChange);
    device.changed.push(*this);
  }
  if (device.modules_counter.load() == nullptr) {
    device.counter.load()->fetch_add(1);
  } else if (!from_module) {
    notifier::advance_event_counter();
  }
  worker::wake();
  return first;
}

ummunotify_event Region::take_event() {
  const Range hint = hint_;
  const bool exact = pending_.exchange(kNone) == kOneChange;
  return {UMMUNOTIFY_EVENT_TYPE_INVAL, exact ? uint32_t{UMMUNOTIFY_EVENT_FLAG_HINT} : 0U,
          exact ? hint.start : range().start, exact ? hint.end : range().end, cookie_};
}

// This function and the next two need the device's lock.
void collect(Device& device) {
  List<Region, &Region::link> in_order;
  device.changed.drain([&](Region& region) { in_order.prepend(region); });
  while (Region* region = in_order.take_first()) device.unread.append(*region);
}

void update_pipe(Device& device) {
  collect(device);
  const bool readable = !device.unread.empty() || device.owes_last || device.expects_event.load();
  if (std::exchange(device.is_readable, readable) == readable) return;
  char byte = 0;
  pollfd waiting{device.reading_end.get(), POLLIN, 0};
  timespec at_once{};
  if (!(readable ? device.writing_end : device.reading_end).still_ours()) return;
  if (readable) {
    sys::call(SYS_write, device.writing_end.get(), &byte, 1);
  } else if (sys::call(SYS_ppoll, &waiting, 1, &at_once, nullptr, 0) == 1) {
    sys::call(SYS_read, waiting.fd, &byte, 1);  // unless a duplicate descriptor has read it
  }
}

void remove(Device& device, Region& region) {
  notifier::disarm(region);
  device.expects_event.store(false);
  collect(device);
  if (region.has_event()) device.unread.remove(region);
  device.regions.remove(region);
  device.pool.give_back(&region);
}

// A hook leaves a busy device to the worker.
void update_pipes(sys::Nanos timeout) {
  for (Device& device : devices()) {
    if (device.changed.top() == nullptr && !device.expects_event.load()) continue;
    const NoSignals blocked;
    if (!device.lock.try_lock_for(timeout)) continue;
    const std::lock_guard guard(device.lock, std::adopt_lock);
    update_pipe(device);
  }
}

struct PipeUpdater final : worker::Task {
  sys::Nanos run() override {
    update_pipes(sys::kNever);
    return sys::kNever;
  }
};

// A client trusts its cache while the counter stands still, and the thread that made a raw call
// goes on before the event is applied. So the counter moves first, and read() waits for the rest.
void move_counters() {
  for (Device& device : devices()) {
    if (device.of_the_program.get() >= 0 && device.counter.load() != nullptr) {
      device.counter.load()->fetch_add(1);
    }
  }
}

int start() {
  static constinit PipeUpdater updater;
  static constinit notifier::HookCallbacks callbacks{.before_call = [] { update_pipes(0); },
                                                     .before_delivery = move_counters};
  if (!worker::start()) return -EAGAIN;
  if (state.process.exchange(sys::process_id()) == 0) worker::add(updater);
  notifier::hook_callbacks::add(callbacks);
  return 0;
}

// Under the device's lock, with no region in it.
int prepare_counter(Device& device) {
  const notifier::EventCounter modules = notifier::event_counter();
  device.modules_counter.store(modules.value);
  if (modules.value != nullptr) {
    device.counter_file.keep(
        Descriptor(sys::status(SYS_fcntl, modules.descriptor, F_DUPFD_CLOEXEC, 0)));
    return device.counter_file.get() >= 0 ? 0 : -EMFILE;
  }
  Descriptor file(sys::status(SYS_memfd_create, "ummunotify", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!file.valid()) return file.get();
  if (const int error = sys::status(SYS_ftruncate, file.get(), page_size())) return error;
  void* old = device.counter.load();
  const long page = sys::call(SYS_mmap, old, page_size(), PROT_READ | PROT_WRITE,
                              MAP_SHARED | (old != nullptr ? MAP_FIXED : 0), file.get(), 0);
  if (page < 0) return static_cast<int>(page);
  sys::call(SYS_fcntl, file.get(), F_ADD_SEALS, linux_abi::kSealFutureWrite);
  device.counter.store(pointer_to<std::atomic<uint64_t>>(static_cast<uintptr_t>(page)));
  device.counter_file.keep(std::move(file));
  return 0;
}

// Returns the number of events.
size_t take_events(Device& device, std::span<ummunotify_event> events) {
  const checks::NotInHook not_in_hook;  // a SIGIO handler may have interrupted one
  device.expects_event.store(false);
  const std::atomic<uint64_t>* const modules = device.modules_counter.load();
  const uint64_t counter = (modules != nullptr ? modules : device.counter.load())->load();
  notifier::wait_for_events();
  const NoSignals blocked;
  const std::lock_guard guard(device.lock);
  if (device.of_the_program.get() < 0) return 0;
  collect(device);
  size_t count = 0;
  for (; count < events.size() && !device.unread.empty(); device.owes_last = true) {
    Region& region = *device.unread.take_first();
    events[count++] = region.take_event();
  }
  if (count < events.size() && (device.owes_last || counter != device.counter_told)) {
    events[count++] = {UMMUNOTIFY_EVENT_TYPE_LAST, 0, 0, 0, counter};
    device.counter_told = counter;
    device.owes_last = false;
  }
  update_pipe(device);
  return count;
}

}  // namespace

int open(int flags) {
  if (const int error = notifier::start()) return error;
  const NoSignals blocked;
  const std::lock_guard opening(state.opening);
  if (const int error = start()) return error;
  auto* const device =
      std::find_if(state.devices.begin(), state.devices.end(),
                   [](const Device& other) { return !other.of_the_program.still_ours(); });
  if (device == state.devices.end()) return -EMFILE;
  close(*device);  // the program may have closed it unseen, as with close_range
  const std::lock_guard guard(device->lock);
  std::array<int, 2> ends{};
  if (const int error = sys::status(SYS_pipe2, ends.data(), O_CLOEXEC | (flags & O_NONBLOCK))) {
    return error;
  }
  Descriptor theirs(ends[0]);
  Descriptor writing(ends[1]);
  Descriptor reading(sys::status(SYS_fcntl, ends[0], F_DUPFD_CLOEXEC, 0));
  if (!reading.valid()) return reading.get();
  if (const int error = prepare_counter(*device)) return error;
  if ((flags & O_CLOEXEC) == 0) sys::call(SYS_fcntl, theirs.get(), F_SETFD, 0);
  device->reading_end.keep(std::move(reading));
  device->writing_end.keep(std::move(writing));
  device->is_readable = device->owes_last = false;
  device->counter_told = 0;
  device->of_the_program.follow(theirs.get());
  state.used.store(
      std::max(state.used.load(), static_cast<size_t>(device - state.devices.begin()) + 1));
  return theirs.release();
}

// The number may have been closed behind our back, and be another file's now.
Device* find(int descriptor) {
  for (Device& device : devices()) {
    const KeptDescriptor& theirs = device.of_the_program;
    if (theirs.get() == descriptor && theirs.still_ours()) return &device;
  }
  return nullptr;
}

long read(Device& device, void* buffer, size_t bytes) {
  std::array<ummunotify_event, 64> events{};
  const size_t room = std::min(bytes / sizeof(ummunotify_event), events.size());
  if (room == 0) return 0;
  if (buffer == nullptr) return -EFAULT;
  while (true) {
    if (const size_t count = take_events(device, std::span(events).first(room))) {
      std::memcpy(buffer, events.data(), count * sizeof(ummunotify_event));
      return static_cast<long>(count * sizeof(ummunotify_event));
    }
    pollfd waiting{device.of_the_program.get(), POLLIN, 0};
    if (waiting.fd < 0) return -EBADF;
    if ((sys::call(SYS_fcntl, waiting.fd, F_GETFL) & O_NONBLOCK) != 0) return -EAGAIN;
    if (poll(&waiting, 1, -1) < 0) return -errno;
  }
}

int control(Device& device, unsigned long request, void* argument) {
  if (argument == nullptr) return -EFAULT;
  if (request == UMMUNOTIFY_EXCHANGE_FEATURES) {
    std::memset(argument, 0, sizeof(uint32_t));
    return 0;
  }
  ummunotify_register_ioctl asked{};
  if (request == UMMUNOTIFY_REGISTER_REGION) {
    std::memcpy(&asked, argument, sizeof(asked));
  } else if (request == UMMUNOTIFY_UNREGISTER_REGION) {
    std::memcpy(&asked.user_cookie, argument, sizeof(asked.user_cookie));
  } else {
    return -ENOTTY;
  }
  const CallerState caller;
  const NoSignals blocked;
  const std::lock_guard guard(device.lock);
  const uint64_t number = asked.user_cookie / 2;  // an index has no place for the largest
  Region* region = device.regions.find(
      number, [&](const Region& other) { return other.cookie() == asked.user_cookie; });
  if (request == UMMUNOTIFY_UNREGISTER_REGION) {
    if (region == nullptr) return -EINVAL;
    remove(device, *region);
    update_pipe(device);
    return 0;
  }
  if (region != nullptr || asked.start >= asked.end || asked.end > kAddressLimit) return -EINVAL;
  if ((region = device.pool.take(device.arena)) == nullptr) return -ENOMEM;
  device.regions.insert(*region, number);
  region->start(device, {asked.start, asked.end}, asked.user_cookie);
  return 0;
}

void close(Device& device) {
  if (state.process.load() != sys::process_id()) return;
  const SavedErrno saved;
  const NoSignals blocked;
  const std::lock_guard guard(device.lock);
  device.of_the_program.follow(-1);
  while (Region* region = device.regions.find_if([](const Region&) { return true; })) {
    remove(device, *region);
  }
  // The last to close is the writing end, which would raise SIGIO for a reader that still asks for
  // it.
  if (device.reading_end.still_ours()) sys::call(SYS_fcntl, device.reading_end.get(), F_SETFL, 0);
  device.counter_file.close_if_ours();
  device.reading_end.close_if_ours();
  device.writing_end.close_if_ours();
}

int file_to_map(const Device& device, size_t length, off_t offset) {
  if (round_up(length, page_size()) != page_size() || offset != 0) return -EINVAL;
  return device.counter_file.still_ours() ? device.counter_file.get() : -EBADF;
}

}  // namespace pinwatch::ummunotify
