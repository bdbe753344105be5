#include "notifier/userfaultfd/whole_mappings.h"

#include "base/linux/userfaultfd.h"
#include "notifier/registry.h"
#include "notifier/userfaultfd/record.h"
#include "runtime/worker.h"

namespace pinwatch::notifier::whole_mappings {

PINWATCH_FORK_WIPED(RegisteredMappings, record);

namespace {

// Unregistering walks every page, so larger anonymous mappings stay registered until they are
// unmapped.
constexpr size_t kLargestUnregistered = size_t{32} << 20;

// Unregisters the whole mappings of some pages of a run.
void unregister(Range run, Range pages) {
  const Range mappings = mappings_of(pages);
  // The late event of a raw move to here would record the pages as registered again.
  if (mappings.empty() || !sources::probe(*owner)) return;
  sources::wait_for_delivery();
  // Under the lock, because a new watch is inserted before it registers its mappings.
  const std::lock_guard guard(registry);
  if (registry.watches().first(mappings) != nullptr) return;
  // A hook whose call is in flight there or beside them may be about to register a part again.
  if (record.all.run_at(run.start) != run || registry.in_flight.overlaps(mappings.with_edges())) {
    return remove_later(mappings);
  }
  // The mappings may have the program's own userfaultfd, which older kernels would let us remove.
  if (add_to_source(mappings) == 0) remove_from_source(mappings);
  record.remove(mappings);
  registry.count_mapping_change();
  registry.known_mappings().remove(mappings);
}

// Under the lock. The run of registered pages at an address, if it is to be unregistered.
Range unneeded_run_at(uintptr_t address) {
  const Range run = record.all.run_at(address);
  return run.size() <= kLargestUnregistered && registry.watches().first(run) == nullptr ? run
                                                                                        : Range{};
}

// A file has no fault-around while it is registered, so neither its size nor a neighbour keeps it.
void remove_unwatched(Range pages) {
  std::unique_lock guard(registry);
  const bool is_of_a_file = record.anonymous.run_at(pages.start).empty();
  const Range with_file = is_of_a_file ? record.all.run_at(pages.start) : Range{};
  guard.unlock();
  if (!with_file.empty()) unregister(with_file, pages);
  for (const uintptr_t address : {pages.start - 1, pages.start, pages.end}) {
    guard.lock();
    const Range run = unneeded_run_at(address);
    guard.unlock();
    if (!run.empty()) unregister(run, run);
  }
}

}  // namespace

bool in_use() { return owner != nullptr && sources::running() == owner; }

int add_to_source(Range pages) {
  return in_use() ? userfaultfd::add(descriptor.get(), pages) : -EBADF;
}

void remove_from_source(Range pages) {
  if (in_use() && !pages.empty()) userfaultfd::remove(descriptor.get(), pages);
}

bool for_each_registered_part(Range pages, bool takes, FunctionRef<void(Range, bool)> visit) {
  for (Range rest = pages; !rest.empty();) {
    Registry::Guard guard = registry.try_lock();
    const Range part = guard ? record.all.first_part(rest) : Range{};
    if (part.empty()) return guard.owns_lock();
    const bool anonymous = record.anonymous.contains(part);
    if (takes) record.remove(part);
    guard.unlock();
    visit(part, anonymous);
    rest = rest.after(part);
  }
  return true;
}

int add(Range pages, const Subscription& subscription) {
  const MappingInfo& memory = subscription.memory;
  if (memory.remembered) return 0;
  if (!may_have_split.load()) may_have_split.store(true);
  if (const int error = add_to_source(memory.mappings)) return error;
  std::unique_lock guard(registry);
  const bool had_them = record.all.contains(memory.mappings);
  record.add(memory.mappings, memory.is_anonymous());
  guard.unlock();
  // Remembering costs a second look, which pays only for a mapping that has more than one miss. The
  // caller's pages are registered by now. So if that look finds them in one mapping, all of it is
  // registered, and whatever ends it will be reported.
  if (!had_them || !subscription.pins || !memory.first_mapping.range.contains(pages)) return 0;
  const uint64_t changes = registry.mapping_changes();
  const MappingInfo now = MappingInfo::of_pinned(pages, subscription.callers_pages);
  guard.lock();
  if (now.first_mapping.range.contains(pages)) registry.remember(now, changes);
  return 0;
}

void remove_later(Range pages) {
  // As a rule the pages are gone, or are part of a heap that other watches still need.
  if (!record.all.touches(pages) ||
      (record.anonymous.contains(pages) && unneeded_run_at(pages.start).empty())) {
    return;
  }
  record.unneeded.add(pages);
  worker::tidy_later();
}

// Upwards only, because pages that cannot be unregistered yet are left for the next time.
void remove_unwatched_now() {
  for (Range rest = Range::everything(); in_use();) {
    std::unique_lock guard(registry);
    const Range pages = record.unneeded.first_part(rest);
    record.unneeded.remove(pages);
    guard.unlock();
    if (pages.empty()) return;
    remove_unwatched(pages);
    rest = rest.after(pages);
  }
}

}  // namespace pinwatch::notifier::whole_mappings
