#include "notifier/notifier.h"

#include <cerrno>
#include <mutex>

#include "notifier/bypass.h"
#include "notifier/kernel_source.h"
#include "notifier/process.h"
#include "notifier/trace.h"
#include "notifier/whole_mappings.h"

namespace pinwatch::notifier {
namespace {

bool wait_for_announcements(Range range) {
  // Pairs with the exchange in Announcements::open().
  std::atomic_thread_fence(std::memory_order_seq_cst);
  return sys::poll_until(kBriefWait, [&] { return !process.announcements.overlaps(range); });
}

// Lets every release pass that began before the watch was listed. One that hits the watch meanwhile
// is the previous owner's, so the watch starts afresh.
bool wait_for_earlier_releases(Watch& watch) {
  for (int attempt = 0; attempt < 4; ++attempt) {
    if (!wait_for_announcements(watch.range().pages())) return false;
    if (!kernel::probe() && kernel::alive()) return false;
    settle();
    if (!process.registry.forget_changes(watch)) return true;
  }
  return false;
}

int connect_sources(Watch& watch, Range handed, const Survey& memory, uint64_t version) {
  const Range pages = watch.range().pages();
  if (!memory.all_mapped) {
    process.registry.note_holes(watch);
    return -EFAULT;
  }
  if (memory.unknown || memory.foreign) return -EOPNOTSUPP;
  // Listed first: a hook that sees a file change, or a way past the hooks, then finds the watch.
  if (memory.has_inode) process.registry.list_file(watch, memory);
  if (memory.named && (!process.symbols_hooked || process.gate.has(Gate::kHooksBypassed))) {
    return -EOPNOTSUPP;
  }
  if (memory.has_inode && !wait_for_announcements(Announcements::kFiles)) return -EAGAIN;
  const bool always_doubtful = memory.loaded_image || overlaps_thread_stack(pages);
  if (!whole_mappings::add(watch, memory, version) &&
      (always_doubtful || process.gate.hits_must_probe() ||
       process.rebind_new_objects != nullptr)) {
    return -EOPNOTSUPP;
  }
  const Registry::Extra extra = process.registry.trust(watch, handed, always_doubtful);
  if (extra == Registry::Extra::kRefused) return -EAGAIN;
  // Registering skips holes, and unseen pages can come and go. One mapping has none.
  if (extra == Registry::Extra::kUnseen && !Survey::of(pages).first_mapping.contains(pages)) {
    return -EAGAIN;
  }
  return 0;
}

}  // namespace

Armed arm(Watch& watch, Range range, Range handed) {
  rebind_new_objects();
  trace::Origin room;
  const trace::Origin* origin = trace::captured(room);
  const bool listed =
      process.registry.list(watch, range, origin != nullptr ? &origin->stack : nullptr);
  const bool quiet = listed && wait_for_earlier_releases(watch);
  const uint64_t version = whole_mappings::version();
  Armed armed{.memory = Survey::of(range.pages())};
  if (quiet || !armed.memory.all_mapped) {
    armed.error = connect_sources(watch, handed.pages(), armed.memory, version);
  } else if (listed) {
    armed.error = -EAGAIN;
  } else {
    armed.error = range.end > PageSet::kLimit ? -EOPNOTSUPP : -ENOMEM;
  }
  return armed;
}

void arm_guard(Watch& watch, Range range, Sharing& sharing) {
  for (int attempt = 0; attempt < 8; ++attempt) {
    const Armed armed = arm(watch, range, range);
    sharing = armed.memory.sharing();
    if ((armed.error == 0 || armed.error == -EOPNOTSUPP) && watch.publish()) return;
    disarm(watch);
  }
}

void arm_guard_within(Watch& watch, Range range) {
  process.registry.list(watch, range, nullptr);
  // Only a neighbour's free can have come in between.
  while (!watch.publish()) process.registry.forget_changes(watch);
}

void disarm(Watch& watch) {
  if (trace::active()) settle();  // or a release that has returned could go unreported
  if (process.registry.unlist(watch)) whole_mappings::remove_unwatched(watch.range().pages());
}

void want_confirmations() { process.wants_confirmations.store(true); }

void settle() {
  process.gate.wait_for_reader();
  if (process.gate.has_backlog() && !process.registry.interrupted_its_holder()) {
    const std::lock_guard apply_it(process.registry);
  }
}

bool may_use(Watch& watch, Range part, bool handed) {
  settle();
  if (!watch.valid()) return false;
  if (process.gate.hits_must_probe() || Registry::doubts(watch, part)) {
    if (!Registry::has_kernel_events(watch) || !kernel::probe()) return false;
    settle();
    if (handed) process.registry.clear_doubt(watch, part);
  }
  std::atomic_thread_fence(std::memory_order_acquire);  // pairs with the fence in clear_doubt()
  return watch.valid();
}

Standstill::Standstill() { process.registry.lock(); }

Standstill::~Standstill() { process.registry.unlock(); }

void request_invalidation(Range range) {
  trace::Origin origin;
  const Change change{.range = range,
                      .cause = PINWATCH_REQUESTED,
                      .source = PINWATCH_FROM_CALLER,
                      .origin = trace::captured(origin)};
  if (!process.registry.post(change) && trace::wants_all_releases()) trace::release(change);
}

}  // namespace pinwatch::notifier
