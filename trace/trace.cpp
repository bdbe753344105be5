#include "trace/trace.h"

#include <sys/shm.h>

#include <cstdlib>
#include <string_view>

#include "base/containers/arena.h"
#include "base/file_name.h"
#include "trace/internal.h"

namespace pinwatch::trace {

namespace {

// The first fields of a ring that nobody listens to. No code reads the others in such a ring.
alignas(Ring) constinit std::array<std::byte, offsetof(Ring, modules)> unheard{};
constinit int32_t rank = -1;
constinit bool sanitized = false;
PINWATCH_FORK_WIPED(PerThread<Timing>, timings);

// The variable can outlive the tool, and its number then mean another segment.
Ring* tools_ring() {
  const char* text = secure_getenv(kRingVariable);
  if (text == nullptr) return nullptr;
  char* rest = nullptr;
  const long id = std::strtol(text, &rest, 10);
  shmid_ds segment{};
  if (*rest != ':' || sys::call(SYS_shmctl, id, IPC_STAT, &segment) != 0 ||
      segment.shm_segsz != sizeof(Ring) ||
      (segment.shm_cpid != 0 && segment.shm_cpid != std::strtol(rest + 1, nullptr, 10))) {
    return nullptr;  // in another namespace of process ids, the maker is 0
  }
  const long address = sys::call(SYS_shmat, id, nullptr, 0);
  if (address < 0) return nullptr;
  auto* found = pointer_to<Ring>(static_cast<uintptr_t>(address));
  if (found->magic == Ring::kMagic) return found;
  sys::call(SYS_shmdt, found);
  return nullptr;
}

Event event_of(Type type, const MemoryChange& change) {
  return {{.type = type,
           .through_glibc = change.origin.through_glibc,
           .thread = change.origin.thread,
           .cause = change.cause,
           .source = change.source,
           .range = change.range,
           .call = CallName(change.call)},
          {.own = change.origin.stack}};
}

}  // namespace

constinit std::atomic<void*> current_ring{&unheard};  // use() pairs with ring()

void attach(const char* file_name, uint32_t stack_depth, bool is_sanitized) {
  const std::string_view text = rank_of_this_process();
  std::from_chars(text.begin(), text.end(), rank);
  sanitized = is_sanitized;
  prepare_stacks(stack_depth);
  Ring* found = tools_ring();
  if (found == nullptr && file_name != nullptr) found = file::make_ring(file_name);
  if (found == nullptr) return;
  load_unwinder();
  use(found);
  found->processes.fetch_add(1, std::memory_order_relaxed);
}

void start() {
  file::start();
  offer_status(rank);
  write({{.type = Type::kStart}, {}});
}

void flush() {
  flush_counts();
  file::flush();
}

void use(Ring* ring) {
  current_ring.store(ring != nullptr ? static_cast<void*>(ring) : &unheard,
                     std::memory_order_release);
}

// After the first check there may be another ring than the caller saw, which does no harm.
void write(const Event& event) {
  Ring& head = trace::ring();
  if (!head.listening.load(std::memory_order_acquire)) return;
  Ring* const ring = with_tables(head);
  if (ring == nullptr) {
    head.lost.fetch_add(1, std::memory_order_relaxed);
    return;
  }
  const sys::Nanos now = sys::now(CLOCK_REALTIME);
  if (now > ring->listens_until.load(std::memory_order_relaxed)) {
    ring->all_changes.store(false, std::memory_order_relaxed);
    ring->listening.store(false, std::memory_order_relaxed);
  }
  const size_t room = Ring::kSlots - (is_an_error(event.facts.type) ? 0 : Ring::kSlotsForErrors);
  uint64_t position = ring->head.load(std::memory_order_relaxed);
  do {
    // Pairs with the tool's store, after which it no longer reads the slot.
    if (position >= ring->tail.load(std::memory_order_acquire) + room) {
      ring->lost.fetch_add(1, std::memory_order_relaxed);
      return;
    }
  } while (!ring->head.compare_exchange_weak(position, position + 1, std::memory_order_relaxed));
  Ring::Slot& slot = ring->slots[position % Ring::kSlots];
  slot.event = event;
  Facts& facts = slot.event.facts;
  facts.sanitized = sanitized;
  facts.time = now;
  facts.process = sys::process_id();
  facts.rank = rank;
  slot.written.store(position + 1, std::memory_order_release);  // pairs with the tool's load
  file::wake();
}

void unfollowed(Gap gap, uint64_t number) {
  const Origin origin = capture();
  write({{.type = Type::kUnfollowed, .gap = gap, .thread = origin.thread, .number = number},
         {.own = origin.stack}});
}

void count_registration() { ring().registrations.fetch_add(1, std::memory_order_relaxed); }

void memory_change(const MemoryChange& change) { write(event_of(Type::kMemoryChange, change)); }

void invalidation(const MemoryChange& change, const Registration& registration,
                  Stack registered_at) {
  Event event = event_of(Type::kInvalidation, change);
  event.facts.registration = registration;
  event.stacks.registered_at = registered_at;
  write(event);
}

Stopwatch::Stopwatch() {
  if (!active()) return;
  scope_.emplace(timings, Timing{sys::now(), timings.find() != nullptr});
}

bool is_inner_registration() {
  const Timing* const running = timings.find();
  return running != nullptr && running->inner;
}

// One call may register several buffers. Its time goes to the first.
Stack registered(const Registration& registration, bool pins, bool in_background) {
  if (!active()) return Stack::kNone;
  Timing* const running = timings.find();
  const Timing timing = running != nullptr ? *running : Timing{};
  if (running != nullptr) running->started = 0;
  const sys::Nanos took = timing.started != 0 ? sys::now() - timing.started : 0;
  const size_t memlock = sys::limit_of(RLIMIT_MEMLOCK);
  const Origin origin = capture(Caller::kMayWait);
  write({{.type = Type::kRegistration,
          .thread = origin.thread,
          .range = registration.range,
          .registration = registration,
          .cost = {pins, timing.inner, took, memlock != SIZE_MAX ? memlock : 0, in_background}},
         {.own = origin.stack}});
  return origin.stack;
}

void deregistered(const Registration& registration, bool pins) {
  if (!active()) return;
  write({{.type = Type::kDeregistration,
          .thread = sys::thread_id(),
          .range = registration.range,
          .registration = registration,
          .cost = {.pins = pins}},
         {}});
}

}  // namespace pinwatch::trace
