// The shared memory through which traced processes send events to the tool. Both ends come from one
// build, so this is no stable format.
#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <string_view>

#include "base/range.h"

namespace pinwatch::trace {

// Names a file that holds a Ring.
inline constexpr const char* kRingVariable = "PINWATCH_TRACE_RING";

struct Frame {
  uint64_t module : 16;  // an index into Ring::modules plus one; 0: `offset` is an address
  uint64_t offset : 48;  // of a return address, from the module's load bias
};

struct Stack {
  uint32_t depth;
  std::array<Frame, 32> frames;
};

// Who did something. A thread of 0 means that it is not known.
struct Origin {
  int32_t thread;
  Stack stack;
};

struct MemoryChange {
  Range range;
  uint32_t cause = 0;   // enum pinwatch_cause
  uint32_t source = 0;  // enum pinwatch_source
  const Origin* origin = nullptr;
};

enum class Kind : uint8_t { kWatch, kPinned, kOdp, kVerbs, kIoUring, kGrant, kLibfabric, kUcx };

// As trace files have them.
inline constexpr std::array kKinds{"watch",    "pinned", "odp",       "verbs",
                                   "io_uring", "grant",  "libfabric", "ucx"};

constexpr std::string_view name_of(Kind kind) {
  return static_cast<size_t>(kind) < kKinds.size() ? kKinds[static_cast<size_t>(kind)] : "unknown";
}

// By the bits of enum pinwatch_cause and enum pinwatch_source.
template <size_t Count>
constexpr std::string_view name_of_bit(uint32_t bit, const std::array<const char*, Count>& names) {
  const auto index = static_cast<size_t>(std::countr_zero(bit));
  return std::has_single_bit(bit) && index < Count ? names[index] : "unknown";
}
inline constexpr std::array kCauses{"unmapped", "replaced", "discarded",
                                    "moved",    "freed",    "requested"};
inline constexpr std::array kSources{"hook", "kernel", "caller"};

inline constexpr int kFileVersion = 1;

struct Registration {
  Range range;
  uint32_t lkey = 0;
  uint32_t rkey = 0;
  Kind kind = Kind::kWatch;
  bool in_use = false;
  bool revoked = false;
};

enum class Type : uint8_t {
  kMemoryChange,
  kInvalidation,
  kRegistration,
  kDeregistration,
  kStaleKey
};
inline constexpr std::array kTypes{"release", "invalidation", "registration", "deregistration",
                                   "stale_key"};

constexpr bool has_cause(Type type) {
  return type != Type::kRegistration && type != Type::kDeregistration;
}

// Of a registration or its end.
struct Cost {
  bool pins = false;   // it is the kernel's own, and not paged on demand
  bool inner = false;  // a cache made it to serve another that is reported too
  int64_t nanoseconds = 0;
  uint64_t memlock = 0;  // the limit, or 0 if there is none
};

struct Event {
  int64_t time;  // nanoseconds since 1970
  int32_t process;
  int32_t rank;  // or -1
  Type type;
  uint32_t cause;
  uint32_t source;
  Range range;
  Origin origin;
  Registration registration;  // unless the type is kMemoryChange
  Cost cost;
  Stack registered_at;
  Stack lost_at;  // of a stale key, whose origin is the post
};

// Many processes write and the tool reads. A writer never waits: it counts what does not fit.
struct Ring {
  static constexpr uint64_t kMagic = 0x70696e7761746302;
  static constexpr size_t kSlots = 32768;

  struct Slot {
    std::atomic<uint64_t> written;  // the position plus one; write() pairs with the ring's reader
    Event event;
  };

  struct Module {
    std::atomic<uint64_t> hash;  // of the path; claims the entry, and publishes nothing
    std::atomic<bool> written;   // intern() pairs with RingReader::resolve()
    std::array<char, 1015> path;
  };

  uint64_t magic;
  // A tool that attaches keeps moving the time on. If it is killed, the writers stop by themselves.
  std::atomic<bool> listening;    // the tool's store pairs with write(), for `listens_until`
  std::atomic<bool> all_changes;  // only while listening; this and the next six publish nothing
  std::atomic<int64_t> listens_until;
  std::atomic<uint64_t> processes;
  std::atomic<uint64_t> registrations;
  std::atomic<uint64_t> devices_opened;
  std::atomic<uint64_t> lookups_confirmed;  // for the cache of a middleware
  std::atomic<uint64_t> lost;
  alignas(64) std::atomic<uint64_t> head;  // relaxed; the next position to claim
  alignas(64) std::atomic<uint64_t> tail;  // the next to read; the reader pairs with write()
  std::array<Module, 2048> modules;
  std::array<Slot, kSlots> slots;
};

// What each process that has started the notifier offers to tools, in an anonymous file of this
// name.
struct Status {
  static constexpr const char* kFileName = "pinwatch-status";

  struct Totals {
    // their stores pair with the load of `answered`.
    std::atomic<uint64_t> hits, misses, regions, cached_bytes;
  };

  std::atomic<uint64_t> magic;  // its store pairs with the tool's load, for the next three
  int32_t process;
  int32_t rank;
  bool ring_is_free;                    // no other trace takes the events
  std::atomic<uint64_t> invalidations;  // relaxed
  // A tool counts `asked` up and wakes it as a futex. The process copies it once the totals are
  // new.
  std::atomic<uint32_t> asked;     // publishes nothing
  std::atomic<uint32_t> answered;  // answer_tools() pairs with ask_for_totals()
  Totals totals;
  Ring ring;
};

}  // namespace pinwatch::trace
