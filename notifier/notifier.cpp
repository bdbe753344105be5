#include "notifier/notifier.h"

#include <sys/mman.h>

#include <cerrno>
#include <mutex>

#include "notifier/kernel_source.h"
#include "notifier/process.h"
#include "notifier/trace.h"

namespace pinwatch::notifier {
namespace {

// Unregistering walks every page, so larger mappings stay registered until they are unmapped.
constexpr size_t kLargestReleasedMapping = size_t{32} << 20;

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

// Registering part of a mapping splits it, and mremap refuses a split one. The hook for mremap
// mends that. Where calls get past the hooks, or there are too many splits, we make none.
bool use_whole_mappings() {
  if (process.gate.has(Gate::kAlwaysProbe) ||
      process.registry.registered_watches() >= process.split_budget) {
    process.whole_mappings.store(true, std::memory_order_relaxed);
  }
  return process.whole_mappings.load(std::memory_order_relaxed);
}

bool register_with_kernel(Range pages, Range handed, const Survey& memory) {
  if (!kernel::alive()) return false;
  if (pages == memory.mappings) return kernel::add(pages) == 0;
  if (use_whole_mappings()) return kernel::add(memory.mappings) == 0;
  // Parts that are first written apart never become one mapping again.
  if (!memory.shared && !memory.read_only) {
    sys::call(SYS_madvise, handed.start, page_size(), MADV_POPULATE_WRITE);
    if (memory.first_mapping != memory.mappings) {
      sys::call(SYS_madvise, handed.end - page_size(), page_size(), MADV_POPULATE_WRITE);
    }
  }
  // A split is refused inside a huge page, and at the limit on mappings.
  return kernel::add(pages) == 0 || kernel::add(memory.mappings) == 0;
}

int connect_sources(Watch& watch, Range handed, const Survey& memory) {
  const Range pages = watch.range().pages();
  if (!memory.all_mapped) return -EFAULT;
  if (memory.unknown || memory.foreign || (memory.named && !process.symbols_hooked)) {
    return -EOPNOTSUPP;
  }
  if (memory.has_inode) {
    process.registry.list_file(watch, memory);
    if (!wait_for_announcements(Announcements::kFiles)) return -EAGAIN;
  }
  const bool always_doubtful = memory.loaded_image || overlaps_thread_stack(pages);
  const bool registered = register_with_kernel(pages, handed, memory);
  if (registered) {
    process.registry.note_registered(watch);
  } else if (always_doubtful || process.gate.has(Gate::kAlwaysProbe) ||
             process.rebind_new_objects != nullptr) {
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
  if (process.rebind_new_objects != nullptr && !process.rebind_new_objects()) {
    process.gate.raise(Gate::kAlwaysProbe);
  }
  trace::Origin room;
  const trace::Origin* origin = trace::captured(room);
  const bool listed =
      process.registry.list(watch, range, origin != nullptr ? &origin->stack : nullptr);
  const bool quiet = listed && wait_for_earlier_releases(watch);
  Armed armed{.memory = Survey::of(range.pages())};
  if (quiet || !armed.memory.all_mapped) {
    armed.error = connect_sources(watch, handed.pages(), armed.memory);
  } else if (listed) {
    armed.error = -EAGAIN;
  } else {
    armed.error = range.end > PageSet::kLimit ? -EOPNOTSUPP : -ENOMEM;
  }
  return armed;
}

void arm_guard(Watch& watch, Range range, bool& in_a_file) {
  for (int attempt = 0; attempt < 8; ++attempt) {
    const Armed armed = arm(watch, range, range);
    in_a_file = armed.memory.has_inode;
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
  if (!process.registry.unlist(watch)) return;
  const Survey memory = Survey::of(watch.range().pages());
  if (memory.all_mapped && !memory.unknown && memory.mappings.size() <= kLargestReleasedMapping) {
    process.registry.release_mappings(memory.mappings);
  }
}

void want_confirmations() { process.wants_confirmations.store(true); }

void settle() {
  process.gate.wait_for_reader();
  if (process.gate.has_backlog() && !Registry::interrupted_its_holder()) {
    const std::lock_guard apply_it(process.registry);
  }
}

bool may_use(Watch& watch, Range part, bool handed) {
  settle();
  if (!watch.valid()) return false;
  if (process.gate.has(Gate::kAlwaysProbe) || Registry::doubts(watch, part)) {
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
