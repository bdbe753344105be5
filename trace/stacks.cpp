// Turns the calling thread's return addresses into a stack in a ring's table.
#include "trace/trace.h"

#include <fcntl.h>

#include <cstring>
#include <string_view>

#include "base/checks.h"
#include "base/containers/arena.h"
#include "base/loader/loader.h"
#include "base/loader/loader_lock.h"
#include "base/loader/search_order.h"
#include "trace/internal.h"

namespace pinwatch::trace {
namespace {

constexpr size_t kMostOwnFrames = 16;

constinit uint32_t usual_depth = kUsualStackDepth;
constinit decltype(Ring::Module::path) program_path{};

struct State {
  PerThread<Stack> pretended;
  // Finding each frame's module takes far longer than unwinding. An entry has the high bits of the
  // hash of some return addresses, and their stack in the low ones.
  std::array<std::atomic<uint64_t>, 4096> recent{};  // current_stack() pairs with itself
};
PINWATCH_FORK_WIPED(State, state);

constexpr uint64_t kStackBits = std::bit_ceil(sizeof(StackTable::frames) / sizeof(Frame)) - 1;

template <class Item>
uint64_t hash_of(std::span<const Item> items, uint64_t hash = 0) {
  for (const Item& item : items) {
    uint64_t word = 0;
    std::memcpy(&word, &item, sizeof(item));
    hash = (std::rotl(hash, 23) ^ word) * 0x9e3779b97f4a7c15;
  }
  return hash ^ hash >> 32;
}

// The number for Frame::module, or 0 if the table has no room.
uint16_t intern(Ring& ring, std::string_view path) {
  if (path.size() >= program_path.size()) return 0;
  const uint64_t hash = hash_of<char>(path, 1);
  for (size_t step = 0; step < ring.modules.size(); ++step) {
    const size_t index = (hash + step) % ring.modules.size();
    Ring::Module& module = ring.modules[index];
    uint64_t found = module.hash.load(std::memory_order_relaxed);
    if (found == 0 && module.hash.compare_exchange_strong(found, hash)) {
      std::copy(path.begin(), path.end(), module.path.begin());
      module.written.store(true, std::memory_order_release);  // pairs with module_of()
      found = hash;
    }
    if (found == hash) return static_cast<uint16_t>(index + 1);
  }
  return 0;
}

bool is_ours(const link_map& object) {
  return file_name_in(object.l_name).starts_with("libpinwatch");
}

class ReturnAddresses {
 public:
  // The unwinders look objects up too, so the caller's permission to do that covers both steps.
  ReturnAddresses(const Ring& ring, Where where, Caller caller)
      : lookups_(where == Where::kAnywhere, caller == Caller::kMayWait ? sys::kSecond : 0) {
    const uint32_t wanted = ring.stack_depth.load(std::memory_order_relaxed);
    depth_ = std::min(wanted != 0 ? wanted : usual_depth, kGreatestStackDepth);
    if (lookups_.allowed()) count_ = unwind({addresses_.data(), depth_ + kMostOwnFrames}, where);
  }

  [[nodiscard]] std::span<const uintptr_t> all() const { return {addresses_.data(), count_}; }

  [[nodiscard]] bool has_generated_code() const {
    return std::ranges::any_of(
        all(), [](uintptr_t address) { return object_at(pointer_to(address)) == nullptr; });
  }

  // Without our own frames, wherever they are: a middleware's calls pass through our interposers.
  // A hook runs inside libc, whose frames would only stand before the program's call.
  Origin add_to(Ring* ring) const {
    if (ring == nullptr) return {sys::thread_id(), Stack::kNone};
    constexpr uint64_t kOffsetMask = (uint64_t{1} << 48) - 1;
    std::array<Frame, kGreatestStackDepth> frames;
    size_t depth = 0;
    size_t in_glibc = 0;
    for (const uintptr_t address : all()) {
      const link_map* object = object_at(pointer_to(address));
      if (depth == depth_ || (object != nullptr && is_ours(*object))) continue;
      if (depth == 0 && object == &search_order::glibc()) {
        ++in_glibc;
        continue;
      }
      const uint16_t module =
          object == nullptr ? 0
                            : intern(*ring, object == &search_order::program() ? program_path.data()
                                                                               : object->l_name);
      frames[depth++] = {module, (address - (module != 0 ? object->l_addr : 0)) & kOffsetMask};
    }
    return {sys::thread_id(), ring->stacks.add({frames.data(), depth}), in_glibc > 1};
  }

 private:
  ObjectLookups lookups_;
  size_t depth_;
  size_t count_ = 0;
  std::array<uintptr_t, kGreatestStackDepth + kMostOwnFrames> addresses_;
};

}  // namespace

// Two writers that add the same stack at once each store it, which does no harm.
Stack StackTable::add(std::span<const Frame> stack) {
  if (stack.empty()) return Stack::kNone;
  const uint64_t hash = hash_of(stack);
  std::atomic<Stack>* place = nullptr;
  for (size_t step = 0; step < 32; ++step) {
    place = &index[(hash + step) % index.size()];
    const Stack known = place->load(std::memory_order_acquire);
    if (known == Stack::kNone) break;
    const std::span<const Frame> other = find(known);
    if (other.size() == stack.size() &&
        std::memcmp(other.data(), stack.data(), stack.size_bytes()) == 0) {
      return known;
    }
  }
  const uint64_t start = used.fetch_add(stack.size() + 1, std::memory_order_relaxed) + 1;
  if (start + stack.size() > frames.size()) {
    refused.fetch_add(1, std::memory_order_relaxed);
    return Stack::kNone;
  }
  frames[start - 1] = {0, static_cast<uint32_t>(stack.size())};
  std::ranges::copy(stack, &frames[start]);
  place->store(static_cast<Stack>(start), std::memory_order_release);
  return static_cast<Stack>(start);
}

void prepare_stacks(uint32_t depth) {
  usual_depth = depth;
  sys::call(SYS_readlinkat, AT_FDCWD, "/proc/self/exe", program_path.data(),
            program_path.size() - 1);
}

Origin capture_into(Ring& ring, Caller caller) {
  const checks::InHook in_hook;
  return ReturnAddresses(ring, Where::kAnywhere, caller).add_to(with_tables(ring));
}

Origin capture(Caller caller) {
  Ring& ring = trace::ring();
  if (const Stack* pretended = state.pretended.find()) return {sys::thread_id(), *pretended};
  const bool listens = ring.listening.load(std::memory_order_relaxed);
  return listens ? capture_into(ring, caller) : Origin{sys::thread_id(), Stack::kNone};
}

Stack current_stack() {
  Ring& ring = trace::ring();
  if (!ring.listening.load(std::memory_order_relaxed)) return Stack::kNone;
  if (const Stack* pretended = state.pretended.find()) return *pretended;
  const ReturnAddresses addresses(ring, Where::kOutsideHooks, Caller::kMayWait);
  const uint64_t hash = hash_of(addresses.all(), address_of(&ring));
  std::atomic<uint64_t>& entry = state.recent[hash % state.recent.size()];
  uint64_t known = entry.load(std::memory_order_acquire);
  if ((known ^ hash) > kStackBits) {
    // Only the full capture gets through generated code.
    if (addresses.has_generated_code()) return capture_into(ring, Caller::kMayWait).stack;
    known = (hash & ~kStackBits) | static_cast<uint32_t>(addresses.add_to(with_tables(ring)).stack);
    entry.store(known, std::memory_order_release);
  }
  return static_cast<Stack>(known & kStackBits);
}

AsIfCalledFrom::AsIfCalledFrom(Stack stack) : scope_(state.pretended, stack) {}

}  // namespace pinwatch::trace
