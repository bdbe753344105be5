#include "trace/trace.h"

#include <sys/mman.h>
#include <sys/resource.h>

#include <cstdlib>
#include <string_view>

#include "base/arena.h"
#include "base/checks.h"
#include "base/descriptor.h"
#include "base/file_name.h"
#include "base/loader.h"
#include "base/loader_lock.h"
#include "trace/internal.h"

namespace pinwatch::trace {

namespace {

// The first fields of a ring that nobody listens to. No code reads the others in such a ring.
alignas(Ring) constinit std::array<std::byte, offsetof(Ring, modules)> unheard{};
constinit int32_t rank = -1;
PINWATCH_FORK_WIPED(PerThread<Timing>, timings);

constinit decltype(Ring::Module::path) program_path{};

// The number for Frame::module, or 0 if the table has no room.
uint16_t intern(std::string_view path) {
  Ring& ring = trace::ring();
  if (!ring.listening.load(std::memory_order_relaxed) || path.size() >= program_path.size()) {
    return 0;
  }
  uint64_t hash = 0xcbf29ce484222325;  // FNV-1a
  for (const char byte : path) hash = (hash ^ static_cast<unsigned char>(byte)) * 0x100000001b3;
  for (size_t step = 0; step < ring.modules.size(); ++step) {
    const size_t index = (hash + step) % ring.modules.size();
    Ring::Module& module = ring.modules[index];
    uint64_t found = module.hash.load(std::memory_order_relaxed);
    if (found == 0 && module.hash.compare_exchange_strong(found, hash)) {
      std::copy(path.begin(), path.end(), module.path.begin());
      module.written.store(true, std::memory_order_release);  // pairs with the tool's load
      found = hash;
    }
    if (found == hash) return static_cast<uint16_t>(index + 1);
  }
  return 0;
}

Frame to_frame(uintptr_t address) {
  constexpr uint64_t kOffsetMask = (uint64_t{1} << 48) - 1;
  const link_map* object = object_at(pointer_to(address));
  const uint16_t module =
      object == nullptr ? 0
                        : intern(is_main_program(*object) ? program_path.data() : object->l_name);
  return {module, (address - (module != 0 ? object->l_addr : 0)) & kOffsetMask};
}

bool is_ours(uintptr_t address) {
  const link_map* object = object_at(pointer_to(address));
  if (object == nullptr) return false;
  std::string_view name = object->l_name;
  name.remove_prefix(name.rfind('/') + 1);
  return name.starts_with("libpinwatch");
}

// After the first check there may be another ring than the caller saw, which does no harm.
template <class Fill>
void write(Type type, const MemoryChange& change, Fill fill) {
  Ring* const ring = &trace::ring();
  if (!ring->listening.load(std::memory_order_acquire)) return;
  if (sys::now(CLOCK_REALTIME) > ring->listens_until.load(std::memory_order_relaxed)) {
    ring->all_changes.store(false, std::memory_order_relaxed);
    ring->listening.store(false, std::memory_order_relaxed);
  }
  uint64_t position = ring->head.load(std::memory_order_relaxed);
  do {
    // Pairs with the tool's store, after which it no longer reads the slot.
    if (position >= ring->tail.load(std::memory_order_acquire) + Ring::kSlots) {
      ring->lost.fetch_add(1, std::memory_order_relaxed);
      return;
    }
  } while (!ring->head.compare_exchange_weak(position, position + 1, std::memory_order_relaxed));
  Ring::Slot& slot = ring->slots[position % Ring::kSlots];
  slot.event = {};
  slot.event.time = sys::now(CLOCK_REALTIME);
  slot.event.process = sys::process_id();
  slot.event.rank = rank;
  slot.event.type = type;
  slot.event.cause = change.cause;
  slot.event.source = change.source;
  slot.event.range = change.range;
  if (change.origin != nullptr) slot.event.origin = *change.origin;
  fill(slot.event);
  slot.written.store(position + 1, std::memory_order_release);  // pairs with the tool's load
  file::wake();
}

Ring* tools_ring() {
  const char* path = secure_getenv(kRingVariable);
  if (path == nullptr) return nullptr;
  const Descriptor file = Descriptor::open(path, O_RDWR | O_NOCTTY | O_NONBLOCK);
  // The name can outlive the tool, and then mean another file.
  uint64_t magic = 0;
  sys::call(SYS_pread64, file.get(), &magic, sizeof(magic), 0);
  if (magic != Ring::kMagic || sys::call(SYS_lseek, file.get(), 0, SEEK_END) != sizeof(Ring)) {
    return nullptr;
  }
  const long address =
      sys::call(SYS_mmap, nullptr, sizeof(Ring), PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  return address >= 0 ? pointer_to<Ring>(static_cast<uintptr_t>(address)) : nullptr;
}

}  // namespace

constinit std::atomic<void*> current_ring{&unheard};  // use() pairs with ring()

void attach(const char* file_name) {
  const std::string_view text = rank_of_this_process();
  std::from_chars(text.begin(), text.end(), rank);
  Ring* found = tools_ring();
  if (found == nullptr && file_name != nullptr) found = file::make_ring(file_name);
  if (found == nullptr) return;
  load_unwinder();
  use(found);
  found->processes.fetch_add(1, std::memory_order_relaxed);
}

void start() {
  file::start();
  offer_status();
}

void use(Ring* ring) {
  if (program_path[0] == '\0') {
    sys::call(SYS_readlinkat, AT_FDCWD, "/proc/self/exe", program_path.data(),
              program_path.size() - 1);
  }
  current_ring.store(ring != nullptr ? static_cast<void*>(ring) : &unheard,
                     std::memory_order_release);
}

int32_t own_rank() { return rank; }

void capture(Origin& origin) {
  const checks::InHook in_hook;
  std::array<uintptr_t, 44> addresses{};
  const ObjectLookups lookups;  // the unwinders make the same ones
  const size_t depth = lookups.allowed() ? unwind(addresses) : 0;
  size_t first = 0;
  while (first < depth && is_ours(addresses[first])) ++first;
  origin.thread = sys::thread_id();
  origin.stack.depth = static_cast<uint32_t>(std::min(depth - first, origin.stack.frames.size()));
  for (size_t index = 0; index < origin.stack.depth; ++index) {
    origin.stack.frames[index] = to_frame(addresses[first + index]);
  }
}

void count_registration() { ring().registrations.fetch_add(1, std::memory_order_relaxed); }

void memory_change(const MemoryChange& change) {
  write(Type::kMemoryChange, change, [](Event&) {});
}

void invalidation(const MemoryChange& change, const Registration& registration,
                  const Stack* registered_at) {
  write(Type::kInvalidation, change, [&](Event& event) {
    event.registration = registration;
    if (registered_at != nullptr) event.registered_at = *registered_at;
  });
}

Stopwatch::Stopwatch() {
  if (!active()) return;
  scope_.emplace(timings, Timing{sys::now(), timings.find() != nullptr});
}

// One call may register several buffers. Its time goes to the first.
void registered(const Registration& registration, bool pins) {
  if (!active()) return;
  Timing* const running = timings.find();
  const Timing timing = running != nullptr ? *running : Timing{};
  if (running != nullptr) running->started = 0;
  const sys::Nanos took = timing.started != 0 ? sys::now() - timing.started : 0;
  rlimit locked{};
  sys::call(SYS_prlimit64, 0, RLIMIT_MEMLOCK, nullptr, &locked);
  Origin origin;
  capture(origin);
  write(Type::kRegistration, {.range = registration.range, .origin = &origin}, [&](Event& event) {
    event.registration = registration;
    event.cost = {pins, timing.inner, took, locked.rlim_cur != RLIM_INFINITY ? locked.rlim_cur : 0};
  });
}

void deregistered(const Registration& registration, bool pins) {
  write(Type::kDeregistration, {.range = registration.range}, [&](Event& event) {
    event.origin.thread = sys::thread_id();
    event.registration = registration;
    event.cost.pins = pins;
  });
}

void stale_key(const MemoryChange& loss, const Registration& registration,
               const Stack& registered_at) {
  if (!active()) return;
  Origin post;
  capture(post);
  write(Type::kStaleKey, loss, [&](Event& event) {
    event.lost_at = std::exchange(event.origin, post).stack;
    event.registration = registration;
    event.registered_at = registered_at;
  });
}

}  // namespace pinwatch::trace
