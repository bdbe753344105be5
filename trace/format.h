// The shared memory through which traced processes send events to the tool. Both ends come from one
// build, so this is no stable format.
#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <span>
#include <string_view>

#include "base/lock.h"
#include "base/range.h"

namespace pinwatch::trace {

// Has the id of the System V segment that holds a Ring, a colon, and the process that made it.
inline constexpr const char* kRingVariable = "PINWATCH_TRACE_RING";

struct Frame {
  uint64_t module : 16;  // an index into Ring::modules plus one; 0: `offset` is an address
  uint64_t offset : 48;  // of a return address, from the module's load bias
};

inline constexpr uint32_t kUsualStackDepth = 64;
inline constexpr uint32_t kGreatestStackDepth = 256;

// The number of a stack in a ring's StackTable.
enum class Stack : uint32_t { kNone };

// Who did something. A thread of 0 means that it is not known.
struct Origin {
  int32_t thread;
  Stack stack;
  bool through_glibc = false;  // a function such as free has made the system call
};

struct MemoryChange {
  Range range;
  uint32_t cause = 0;   // enum pinwatch_cause
  uint32_t source = 0;  // enum pinwatch_source
  Origin origin{};
  const char* call = nullptr;  // the function of a GPU's driver that did it, if that was seen
};

// The name of such a function, a program or a variable, padded with zeroes.
class CallName {
 public:
  constexpr CallName() = default;
  constexpr explicit CallName(std::string_view name) {
    std::copy_n(name.begin(), std::min(name.size(), letters_.size()), letters_.begin());
  }
  constexpr explicit CallName(const char* name)
      : CallName(std::string_view(name != nullptr ? name : "")) {}
  [[nodiscard]] constexpr std::string_view text() const {
    return {letters_.begin(), std::ranges::find(letters_, '\0')};
  }

 private:
  std::array<char, 32> letters_{};
};

enum class Kind : uint8_t {
  kWatch,
  kPinned,
  kOdp,
  kVerbs,
  kIoUring,
  kGrant,
  kLibfabric,
  kUcx,
  kDmaBuf,
  kDevx,
  kRequest,
  kOpenMpi
};

// What a transfer does with its local buffer.
enum class Operation : uint8_t { kSend, kReceive, kWrite, kRead, kAtomic };

// Why memory was not cached, or a hit had to ask the kernel.
enum class Reason : uint8_t {
  kRemoteRights,
  kOtherRegistration,
  kForkProtection,
  kUnwatchable,
  kDeviceMemory,
  kDiskFile,
  kTooLarge,
  kChanging,
  kEvicted,
  kStrict,
  kHooksNotTrusted,
  kRawUnmap,
  kStackOrLibrary,  // only older trace files have these three
  kFreed,
  kGpuNotIntercepted,
  kSharedMemory
};

enum class Type : uint8_t {
  kMemoryChange,
  kInvalidation,
  kRegistration,
  kDeregistration,
  kStaleKey,
  kInFlight,
  kWriteAfterFree,
  kRemoteAccessError,
  kFailedRegistration,
  kSlowdown,  // this one and those after it concern no memory
  kFollowed,
  kUnfollowed,
  kSetting,
  kStart,
  kExit
};

// What was wrong with the memory of a registration that failed.
enum class Fault : uint8_t { kNone, kUnmapped, kReadOnly, kNoAccess, kDiskFile, kNoPeerMemory };

// What the checks could not follow. From kEnvironment on, they are programs.
enum class Gap : uint8_t {
  kQueuePair,
  kDirectQueuePair,
  kRing,
  kEndpoint,
  kUcxTransfer,
  kEnvironment,
  kOtherUser,
  kOutOfReach,
  kSetUserId,
  kStatic,
  kEveryProcess
};

// As trace files have them.
inline constexpr auto kKinds =
    std::to_array<std::string_view>({"watch", "pinned", "odp", "verbs", "io_uring", "grant",
                                     "libfabric", "ucx", "dmabuf", "devx", "request", "openmpi"});
inline constexpr auto kOperations =
    std::to_array<std::string_view>({"send", "receive", "write", "read", "atomic"});
inline constexpr auto kReasons = std::to_array<std::string_view>(
    {"remote_rights", "other_registration", "fork_protection", "unwatchable", "device_memory",
     "disk_file", "too_large", "changing", "evicted", "strict", "hooks_not_trusted", "raw_unmap",
     "stack_or_library", "freed", "gpu_not_intercepted", "shared_memory"});
// By enum pinwatch_memory.
inline constexpr auto kMemories = std::to_array<std::string_view>(
    {"host", "cuda", "cuda_managed", "rocm", "level_zero", "neuron"});
inline constexpr auto kTypes = std::to_array<std::string_view>(
    {"release", "invalidation", "registration", "deregistration", "stale_key", "in_flight",
     "write_after_free", "remote_access_error", "failed_registration", "slowdown", "followed",
     "unfollowed", "setting", "start", "exit"});
inline constexpr auto kFaults = std::to_array<std::string_view>(
    {"none", "unmapped", "read_only", "no_access", "disk_file", "no_peer_memory"});
inline constexpr auto kGaps = std::to_array<std::string_view>(
    {"queue_pair", "direct_queue_pair", "ring", "endpoint", "ucx_transfer", "environment",
     "other_user", "out_of_reach", "set_user_id", "static", "every_process"});

constexpr std::string_view name_at(std::span<const std::string_view> names, auto index) {
  return static_cast<size_t>(index) < names.size() ? names[static_cast<size_t>(index)] : "unknown";
}
constexpr std::string_view name_of(Kind kind) { return name_at(kKinds, kind); }
constexpr std::string_view name_of(Operation operation) { return name_at(kOperations, operation); }
constexpr std::string_view name_of(Reason reason) { return name_at(kReasons, reason); }
constexpr std::string_view name_of(Type type) { return name_at(kTypes, type); }

// By the bits of enum pinwatch_cause and enum pinwatch_source. Only traces have the last two
// causes.
inline constexpr auto kCauses =
    std::to_array<std::string_view>({"unmapped", "replaced", "discarded", "moved", "freed",
                                     "requested", "reallocated", "deregistered"});
inline constexpr uint32_t kReallocated = 1U << 6;
inline constexpr uint32_t kDeregistered = 1U << 7;
inline constexpr auto kSources =
    std::to_array<std::string_view>({"hook", "kernel", "caller", "driver"});

constexpr std::string_view name_of_bit(uint32_t bit, std::span<const std::string_view> names) {
  return std::has_single_bit(bit) ? name_at(names, std::countr_zero(bit)) : "unknown";
}

inline constexpr int kFileVersion = 1;

struct Registration {
  Range range;
  uint32_t lkey = 0;
  uint32_t rkey = 0;
  Kind kind = Kind::kWatch;
  bool in_use = false;
  bool revoked = false;
  bool chunk = false;     // of a larger buffer
  uint64_t domains = 0;   // if its cache has several; the keys are those of the lowest
  uint64_t wide_key = 0;  // in place of an rkey that has more than 32 bits
  uint32_t memory = 0;    // enum pinwatch_memory
  int32_t device = 0;

  [[nodiscard]] bool is_on_gpu() const { return memory != 0; }
};

constexpr bool has_cost(Type type) {
  return type == Type::kRegistration || type == Type::kDeregistration;
}
constexpr bool has_release_stack(Type type) {
  return type == Type::kStaleKey || type == Type::kInFlight || type == Type::kWriteAfterFree;
}
constexpr bool has_cause(Type type) {
  return type == Type::kMemoryChange || type == Type::kInvalidation || has_release_stack(type);
}
constexpr bool has_registration(Type type) {
  return type != Type::kMemoryChange && type < Type::kSlowdown;
}
constexpr bool is_an_error(Type type) {
  return has_release_stack(type) || type == Type::kRemoteAccessError;
}
constexpr bool has_operation(Type type) {
  return type == Type::kInFlight || type == Type::kRemoteAccessError;
}

// Of a registration or its end.
struct Cost {
  bool pins = false;   // it is the kernel's own, and not paged on demand
  bool inner = false;  // a cache made it to serve another that is reported too
  int64_t nanoseconds = 0;
  uint64_t memlock = 0;     // the limit, or 0 if there is none
  bool background = false;  // no caller waited for it
};

// Of a registration that failed.
struct Refusal {
  int32_t error = 0;
  Fault fault{};
  uint64_t memlock = UINT64_MAX;  // that the kernel applies
  uint64_t pinned = 0;            // by the kernel's count
  uint64_t max_keys = 0;          // or 0 if that is not known
};

// All of an event but its stacks. docs/trace-format.md says which type has which field.
struct Facts {
  Type type = Type::kMemoryChange;
  bool sanitized = false;  // the process has every check on
  Operation operation{};
  Reason reason{};
  Gap gap{};
  bool through_glibc = false;  // see Origin
  int32_t rank = -1;
  int32_t process = 0;
  int32_t thread = 0;
  int64_t time = 0;  // nanoseconds since 1970
  uint32_t cause = 0;
  uint32_t source = 0;
  Range range{};
  Registration registration{};
  Cost cost{};
  Refusal refusal{};
  uint64_t offset = 0;  // of the first byte that was written after the free
  uint64_t count = 0;   // of such bytes, of bytes to pin, of slow lookups or of transfers
  uint64_t number = 0;  // of the queue pair or ring that is not followed
  CallName call{};
};

template <class AnyStack>
struct Stacks {
  AnyStack own{};  // of the event itself; for a transfer, that of its post
  AnyStack registered_at{};
  AnyStack released_at{};
};

struct Event {
  Facts facts;
  Stacks<Stack> stacks;
};

// Holds each distinct stack once, so that a deep one costs an event no more than a shallow one.
// Nothing is ever removed.
struct StackTable {
  // Returns kNone if there is no room. Any thread of any process may call it.
  Stack add(std::span<const Frame> stack);

  // Any number is safe to pass.
  [[nodiscard]] std::span<const Frame> find(Stack stack) const {
    const auto start = static_cast<size_t>(stack);
    if (start == 0 || start >= frames.size()) return {};
    const size_t depth = frames[start - 1].offset;
    return {&frames[start], std::min({depth, size_t{kGreatestStackDepth}, frames.size() - start})};
  }

  std::atomic<uint64_t> used;                             // relaxed
  std::atomic<uint64_t> refused;                          // relaxed
  std::array<std::atomic<Stack>, size_t{1} << 17> index;  // by hash; add() pairs with itself
  // The one before each stack has its depth as `offset`.
  std::array<Frame, size_t{3} << 20> frames;
};

// Many processes write and the tool reads. A writer never waits: it counts what does not fit.
struct Ring {
  // Empty for an address outside every loaded object.
  [[nodiscard]] std::string_view module_of(Frame frame) const {
    if (frame.module == 0 || frame.module > modules.size()) return {};
    const Module& module = modules[frame.module - 1U];
    if (!module.written.load(std::memory_order_acquire)) return {};
    return {module.path.begin(), std::ranges::find(module.path, '\0')};
  }

  static constexpr uint64_t kMagic = 0x70696e7761746307;
  static constexpr size_t kSlots = 32768;
  static constexpr size_t kSlotsForErrors = 256;  // so that a flood of other events hides none

  struct Slot {
    std::atomic<uint64_t> written;  // the position plus one; write() pairs with the ring's reader
    Event event;
  };

  struct Module {
    std::atomic<uint64_t> hash;  // of the path, which claims the entry
    std::atomic<bool> written;   // intern() pairs with module_of()
    std::array<char, 1015> path;
  };

  uint64_t magic;
  // A tool that attaches keeps moving the time on. If it is killed, the writers stop by themselves.
  std::atomic<bool> listening;    // the tool's store pairs with write(), for `listens_until`
  std::atomic<bool> all_changes;  // only while listening
  std::atomic<int64_t> listens_until;
  std::atomic<uint64_t> processes;
  std::atomic<uint64_t> registrations;
  std::atomic<uint64_t> verbs_commands;     // of any libibverbs, also one that bypasses the preload
  std::atomic<uint64_t> lookups_confirmed;  // for the cache of a middleware
  std::atomic<uint64_t> lost;
  std::atomic<uint32_t> stack_depth;       // or 0 for that of the environment
  alignas(64) std::atomic<uint64_t> head;  // relaxed; the next position to claim
  alignas(64) std::atomic<uint64_t> tail;  // the next to read; the reader pairs with write()
  std::array<Module, 2048> modules;
  StackTable stacks;
  std::array<Slot, kSlots> slots;
};

struct Totals {
  uint64_t hits, misses, regions, bytes;
  uint64_t domains;   // of the caches that have several
  uint64_t requests;  // in the background
};

// What each process that has started the notifier offers to tools, in an anonymous file of this
// name.
struct Status {
  static constexpr const char* kFileName = "pinwatch-status";

  struct Slowdown {
    std::atomic<uint64_t> count;     // relaxed
    std::atomic<bool> was_captured;  // relaxed
    std::atomic<Stack> first;        // in `ring`; slowdown() pairs with the tool's load
  };

  std::atomic<uint64_t> magic;  // its store pairs with the tool's load, for the next three
  int32_t process;
  int32_t rank;
  bool ring_is_free;                    // no other trace takes the events
  std::atomic<uint64_t> invalidations;  // relaxed
  // A tool counts `asked` up and wakes the worker thread, which copies it once the totals are new.
  WakeUp wake_up;
  std::atomic<uint32_t> asked;
  std::atomic<uint32_t> answered;  // answer_tools() pairs with ask_for_totals()
  Totals totals;
  std::array<Slowdown, kReasons.size()> slowdowns;
  Ring ring;
};

}  // namespace pinwatch::trace
