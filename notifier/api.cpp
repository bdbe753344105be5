// The notifier's C interface: watches by cookie, a queue of events and a descriptor to poll.
#include <pinwatch/pinwatch.h>

#include <cerrno>
#include <memory>
#include <mutex>
#include <new>
#include <unordered_map>

#include "base/linux/descriptor.h"
#include "base/threads.h"
#include "notifier/gpu/gpu.h"
#include "notifier/notifier.h"
#include "notifier/registry.h"
#include "notifier/source.h"

namespace pinwatch::notifier {
namespace {

class CookieWatch final : public Watch {
 public:
  CookieWatch(pinwatch_notifier& notifier, uint64_t cookie) : cookie_(cookie) {
    set_owner(&notifier);
  }

  // These three are under the registry's lock.
  [[nodiscard]] bool has_event() const { return causes_ != 0; }
  pinwatch_event take_event() {
    const Range bytes = std::exchange(changed_, {});
    return {cookie_, bytes.start, bytes.end, std::exchange(causes_, 0), std::exchange(sources_, 0),
            {}};
  }
  ListLink<CookieWatch> unread_link;

  bool may_lose_pages_unseen = false;  // under its notifier's lock

 private:
  bool changed(const Change& change, bool first) override;
  [[nodiscard]] trace::Registration describe() const override {
    return {.range = range(), .kind = trace::Kind::kWatch};
  }

  uint64_t cookie_;
  Range changed_;
  uint32_t causes_ = 0;
  uint32_t sources_ = 0;
};

}  // namespace
}  // namespace pinwatch::notifier

using namespace pinwatch;            // NOLINT(google-build-using-namespace)
using namespace pinwatch::notifier;  // NOLINT(google-build-using-namespace)

struct pinwatch_notifier {
  const uint32_t fork_generation = notifier::fork_generation();
  const bool watches_gpu_memory = Settings::from_environment().cuda;
  QueueDescriptor event_fd{QueueDescriptor::create()};  // shown under the registry's lock
  std::atomic<uint64_t> generation{1};  // changed() pairs with pinwatch_generation()

  // Held around allocations, so no hook takes it. It comes before the registry's lock.
  Lock<LockRank::kHandle> lock;
  std::unordered_map<uint64_t, CookieWatch> watches;

  // Under the registry's lock.
  List<CookieWatch, &CookieWatch::unread_link> unread;
  ListLink<pinwatch_notifier> link;

  [[nodiscard]] bool inherited() const { return fork_generation != notifier::fork_generation(); }
  void update_event_fd() { event_fd.show(unread.empty()); }
};

namespace pinwatch::notifier {
namespace {

// The reader of userfaultfd cannot use the notifiers' descriptors, so a thread writes them for it.
struct State {
  WakeUp has_events;
  List<pinwatch_notifier, &pinwatch_notifier::link> notifiers;  // under the registry's lock
};
PINWATCH_FORK_WIPED(State, state);

void update_event_fds() {
  while (!thread_must_end(Role::kEventFds)) {
    state.has_events.wait();
    const std::lock_guard guard(registry);
    state.notifiers.for_each([](pinwatch_notifier& notifier) { notifier.update_event_fd(); });
  }
}

bool start_updating_event_fds() {
  return !mode().kernel || mode().module ||
         start_thread(Role::kEventFds, update_event_fds, [] { state.has_events.signal(); });
}

bool CookieWatch::changed(const Change& change, bool first) {
  if (change.stage == Change::Stage::kAfter) return false;
  auto& notifier = *static_cast<pinwatch_notifier*>(owner());
  // The module repeats what a hook has reported, and the unread event stands for both.
  if (change.only_for != kNoMark && changed_.contains(change.range.intersection(range()))) {
    notifier.generation.fetch_add(1);
    return false;
  }
  if (!has_event()) notifier.unread.append(*this);
  changed_ = changed_.hull(change.range.intersection(range()));
  causes_ |= change.cause;
  sources_ |= change.source;
  notifier.generation.fetch_add(1);  // pairs with the load in pinwatch_generation()
  if (sources::this_thread_delivers()) {
    state.has_events.signal();
  } else {
    notifier.update_event_fd();
  }
  return first;
}

void forget(pinwatch_notifier& notifier, CookieWatch& watch) {
  disarm(watch);
  const std::lock_guard guard(registry);
  if (watch.has_event()) notifier.unread.remove(watch);
  notifier.update_event_fd();
}

int check(const pinwatch_notifier* notifier) {
  if (notifier == nullptr) return -EINVAL;
  return notifier->inherited() ? -ESTALE : 0;
}

// The cache can fall back on an uncached region. pinwatch_watch cannot, so it tries for longer.
int arm_with_retries(CookieWatch& watch, Range range, bool watches_gpu_memory) {
  int error = -EAGAIN;
  for (int attempt = 0; attempt < 100 && error == -EAGAIN; ++attempt) {
    const gpu::Memory on_gpu = watches_gpu_memory ? gpu::find(range) : gpu::Memory{};
    const Armed armed =
        on_gpu ? Armed{gpu::arm(watch, range, on_gpu), {}} : arm(watch, range, range);
    watch.may_lose_pages_unseen = armed.memory.others_can_discard && !mode().module;
    error = armed.error;
    if (error == 0 && !watch.publish()) error = -EAGAIN;
    if (error != 0) disarm(watch);
  }
  return error;
}

}  // namespace
}  // namespace pinwatch::notifier

extern "C" {

PINWATCH_EXPORT int pinwatch_notifier_open(pinwatch_notifier** notifier) {
  if (notifier == nullptr) return -EINVAL;
  *notifier = nullptr;
  if (const int error = open(Hooks::kAllowed)) return error;
  std::unique_ptr<pinwatch_notifier> opened(new (std::nothrow) pinwatch_notifier);
  if (opened == nullptr || !opened->event_fd.valid() || !start_updating_event_fds()) {
    close();
    if (opened == nullptr) return -ENOMEM;
    return opened->event_fd.valid() ? -EAGAIN : opened->event_fd.get();
  }
  const std::lock_guard guard(registry);
  state.notifiers.append(*opened);
  *notifier = opened.release();
  return 0;
}

PINWATCH_EXPORT void pinwatch_notifier_close(pinwatch_notifier* notifier) {
  if (notifier == nullptr) return;
  if (notifier->inherited()) {
    // A thread that no longer exists may have been changing the rest.
    notifier->event_fd = QueueDescriptor();
    return;
  }
  for (auto& entry : notifier->watches) forget(*notifier, entry.second);
  {
    const std::lock_guard guard(registry);
    state.notifiers.remove(*notifier);
  }
  delete notifier;
  close();
}

PINWATCH_EXPORT int pinwatch_watch(pinwatch_notifier* notifier, const void* address, size_t length,
                                   uint64_t cookie) {
  if (const int error = check(notifier)) return error;
  const std::optional<Range> range = Range::checked(address, length);
  if (!range) return -EINVAL;
  const std::lock_guard guard(notifier->lock);
  try {
    const auto [entry, is_new] = notifier->watches.try_emplace(cookie, *notifier, cookie);
    if (!is_new) return -EEXIST;
    const int error = arm_with_retries(entry->second, *range, notifier->watches_gpu_memory);
    if (error != 0) notifier->watches.erase(entry);
    return error;
  } catch (const std::bad_alloc&) {
    return -ENOMEM;
  }
}

PINWATCH_EXPORT int pinwatch_unwatch(pinwatch_notifier* notifier, uint64_t cookie) {
  if (const int error = check(notifier)) return error;
  const std::lock_guard guard(notifier->lock);
  const auto entry = notifier->watches.find(cookie);
  if (entry == notifier->watches.end()) return -ENOENT;
  forget(*notifier, entry->second);
  notifier->watches.erase(entry);
  give_up_unwatched_mappings();
  return 0;
}

PINWATCH_EXPORT int pinwatch_valid(pinwatch_notifier* notifier, uint64_t cookie) {
  if (notifier == nullptr) return -EINVAL;
  if (notifier->inherited()) return 0;
  const std::lock_guard guard(notifier->lock);
  const auto entry = notifier->watches.find(cookie);
  if (entry == notifier->watches.end()) return -ENOENT;
  CookieWatch& watch = entry->second;
  return !watch.may_lose_pages_unseen && may_use(watch, watch.range()) ? 1 : 0;
}

PINWATCH_EXPORT uint64_t pinwatch_generation(pinwatch_notifier* notifier) {
  if (check(notifier) != 0) return 0;
  wait_for_events();
  gpu::check(Range::everything());
  return notifier->generation.load();
}

PINWATCH_EXPORT int pinwatch_read(pinwatch_notifier* notifier, pinwatch_event* events,
                                  size_t capacity) {
  if (const int error = check(notifier)) return error;
  if (events == nullptr && capacity != 0) return -EINVAL;
  wait_for_events();
  gpu::check(Range::everything());
  size_t count = 0;
  for (; count < std::min<size_t>(capacity, INT_MAX); ++count) {
    std::unique_lock guard(registry);
    CookieWatch* watch = notifier->unread.take_first();
    if (watch == nullptr) break;
    const pinwatch_event event = watch->take_event();
    notifier->update_event_fd();
    guard.unlock();  // the caller's memory may fault, and its handler may do anything
    events[count] = event;
  }
  return static_cast<int>(count);
}

PINWATCH_EXPORT int pinwatch_notifier_fd(const pinwatch_notifier* notifier) {
  if (const int error = check(notifier)) return error;
  return notifier->event_fd.get();
}

}  // extern "C"
