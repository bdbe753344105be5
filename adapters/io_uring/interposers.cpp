// Follows the fixed buffers of a program's own rings, so that the trace can report their loss.
// liburing makes its system calls inline, so its functions are interposed. syscall() has a hook.
#include <liburing.h>

#include "adapters/io_uring/requests.h"
#include "adapters/preload.h"
#include "adapters/reported.h"
#include "base/containers/arena.h"
#include "hooks/extensions.h"
#include "notifier/failed_registration.h"
#include "notifier/mapping_info.h"
#include "trace/trace.h"

namespace pinwatch::preload {
namespace {

PINWATCH_FORK_WIPED(ReportedTable, fixed_buffers);  // by ring and index

constexpr uint32_t kAll = UINT32_MAX;

// Buffers [first, end) of the ring now are `now`, or none where that is null.
void replace(int ring, uint32_t first, uint32_t end, const iovec* now) {
  const SavedErrno saved;
  if (now != nullptr && (!trace::active() || !notifier_runs())) now = nullptr;
  const auto owner = static_cast<uintptr_t>(ring);
  const std::lock_guard guard(fixed_buffers.lock);
  fixed_buffers.remove(owner, first, end);
  // The more rings there are, the less often each is looked at.
  static constinit size_t calls_to_skip = 0;
  if (end == kAll && calls_to_skip-- == 0) calls_to_skip = fixed_buffers.remove_closed() / 16;
  for (uint32_t index = first; now != nullptr && index < end; ++index, ++now) {
    const Range range = Range::clamped(address_of(now->iov_base), now->iov_len);
    if (range.empty()) continue;
    fixed_buffers.add(owner, {.range = range, .lkey = index, .kind = trace::Kind::kIoUring}, true);
  }
}

void set_table(int ring, const iovec* buffers, uint32_t count) {
  replace(ring, 0, kAll, nullptr);  // the number may have been another ring's
  replace(ring, 0, count, buffers);
}

template <class Item>
std::span<const Item> if_readable(uintptr_t address, size_t count) {
  const auto memory =
      notifier::MappingInfo::of(Range::clamped(address, count * sizeof(Item)).pages());
  const bool is_readable = memory.all_mapped && !memory.unknown && !memory.device_memory;
  return {pointer_to<Item>(address), is_readable ? count : 0};
}

// The call may have failed because its arguments cannot be read.
void report_failure(int error, unsigned operation, uintptr_t argument, unsigned count) {
  const SavedErrno saved;
  std::span<const iovec> buffers;
  if (operation == IORING_REGISTER_BUFFERS) buffers = if_readable<iovec>(argument, count);
  for (const auto& table : if_readable<io_uring_rsrc_register>(
           argument, operation == IORING_REGISTER_BUFFERS2 ? 1 : 0)) {
    buffers = if_readable<iovec>(table.data, table.nr);
  }
  for (const auto& update : if_readable<io_uring_rsrc_update2>(
           argument, operation == IORING_REGISTER_BUFFERS_UPDATE ? 1 : 0)) {
    buffers = if_readable<iovec>(update.data, update.nr);
  }
  if (!buffers.empty()) notifier::report({trace::Kind::kIoUring, error, true}, buffers);
}

// Makes a call that does what io_uring_register does with these arguments. Its success shows that
// `argument` can be read.
auto follow(auto call, int ring, unsigned operation, const void* argument, unsigned count) {
  const trace::Stopwatch stopwatch;
  const auto result = until_it_fits(call, [](long given) { return given == -ENOMEM; });
  if (result < 0 && trace::active()) {
    report_failure(static_cast<int>(result), operation, address_of(argument), count);
  }
  if (result < 0) return result;
  if (operation == IORING_REGISTER_BUFFERS) {
    set_table(ring, static_cast<const iovec*>(argument), count);
  } else if (operation == IORING_REGISTER_BUFFERS2) {
    const auto* table = static_cast<const io_uring_rsrc_register*>(argument);
    set_table(ring, pointer_to<iovec>(table->data), table->nr);
  } else if (operation == IORING_REGISTER_BUFFERS_UPDATE) {
    const auto* update = static_cast<const io_uring_rsrc_update2*>(argument);
    replace(ring, update->offset, update->offset + static_cast<uint32_t>(result),
            pointer_to<iovec>(update->data));
  } else if (operation == IORING_UNREGISTER_BUFFERS) {
    set_table(ring, nullptr, 0);
  }
  return result;
}

// An older liburing calls syscall() too, inside one of our interposers.
long through_syscall(const hooks::SystemCall& hooked, hooks::Call call) {
  const auto& arguments = hooked.arguments;
  const auto ring = static_cast<int>(arguments[0]);
  const auto operation = static_cast<unsigned>(arguments[1]);
  const long result =
      follow(call, ring, operation, pointer_to(static_cast<uintptr_t>(arguments[2])),
             static_cast<unsigned>(arguments[3]));
  if (result >= 0 && sanitizes() && !outer_call_evicts &&
      (operation == IORING_REGISTER_BUFFERS || operation == IORING_REGISTER_BUFFERS2)) {
    trace::unfollowed(trace::Gap::kRing, static_cast<uint64_t>(ring));
  }
  return result;
}

// There is a timeout, because a signal handler may have interrupted the lock's holder to exit.
void end_closed_rings(int /*status*/, void* /*argument*/) {
  if (!fixed_buffers.lock.try_lock_for(100 * sys::kMillisecond)) return;
  const std::lock_guard guard(fixed_buffers.lock, std::adopt_lock);
  fixed_buffers.remove_closed();
  trace::flush();
}

// A handler that is registered this early runs after the destructors of all libraries.
[[gnu::constructor]] void load() {
  hooks::extensions.io_uring_register = through_syscall;
  if (trace::active()) on_exit(end_closed_rings, nullptr);
}

}  // namespace

#define PINWATCH_BIND_NEXT(name, ...) \
  [&] { return call_next<name>("liburing.so.2", #name, __VA_ARGS__); }

extern "C" {

PINWATCH_EXPORT int io_uring_register(unsigned fd, unsigned opcode, const void* arg,
                                      unsigned nr_args) {
  return follow(PINWATCH_BIND_NEXT(io_uring_register, fd, opcode, arg, nr_args),
                static_cast<int>(fd), opcode, arg, nr_args);
}

PINWATCH_EXPORT int io_uring_register_buffers(io_uring* ring, const iovec* iovecs,
                                              unsigned nr_iovecs) {
  return follow(PINWATCH_BIND_NEXT(io_uring_register_buffers, ring, iovecs, nr_iovecs),
                ring->ring_fd, IORING_REGISTER_BUFFERS, iovecs, nr_iovecs);
}

PINWATCH_EXPORT int io_uring_register_buffers_tags(io_uring* ring, const iovec* iovecs,
                                                   const __u64* tags, unsigned nr) {
  return follow(PINWATCH_BIND_NEXT(io_uring_register_buffers_tags, ring, iovecs, tags, nr),
                ring->ring_fd, IORING_REGISTER_BUFFERS, iovecs, nr);
}

PINWATCH_EXPORT int io_uring_register_buffers_update_tag(io_uring* ring, unsigned off,
                                                         const iovec* iovecs, const __u64* tags,
                                                         unsigned nr) {
  const io_uring_rsrc_update2 update{off, 0, address_of(iovecs), address_of(tags), nr, 0};
  return follow(
      PINWATCH_BIND_NEXT(io_uring_register_buffers_update_tag, ring, off, iovecs, tags, nr),
      ring->ring_fd, IORING_REGISTER_BUFFERS_UPDATE, &update, sizeof(update));
}

PINWATCH_EXPORT int io_uring_unregister_buffers(io_uring* ring) {
  return follow(PINWATCH_BIND_NEXT(io_uring_unregister_buffers, ring), ring->ring_fd,
                IORING_UNREGISTER_BUFFERS, nullptr, 0);
}

// Both ABIs have five words in registers, so an interposer can pass on more than it was given.
#define PINWATCH_SUBMIT(name)                                                                \
  PINWATCH_EXPORT int our_##name(io_uring* ring, long b, long c, long d, long e) asm(#name); \
  int our_##name(io_uring* ring, long b, long c, long d, long e) {                           \
    before_submit(*ring);                                                                    \
    return call_next<our_##name>("liburing.so.2", #name, ring, b, c, d, e);                  \
  }

PINWATCH_SUBMIT(io_uring_submit)
PINWATCH_SUBMIT(io_uring_submit_and_get_events)
PINWATCH_SUBMIT(io_uring_submit_and_wait)
PINWATCH_SUBMIT(io_uring_submit_and_wait_timeout)

PINWATCH_EXPORT void io_uring_queue_exit(io_uring* ring) {
  forget_requests_of(*ring);
  set_table(ring->ring_fd, nullptr, 0);
  PINWATCH_BIND_NEXT(io_uring_queue_exit, ring)();
}

}  // extern "C"

}  // namespace pinwatch::preload
