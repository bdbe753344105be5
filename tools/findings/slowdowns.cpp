#include "tools/findings/slowdowns.h"

#include <fmt/format.h>

#include <numeric>

#include "tools/output/text.h"

namespace pinwatch::tool {
namespace {

using trace::Reason;

struct Explanation {
  std::string_view because;
  std::string_view advice;
  // Further sentences, for the processes that they apply to.
  std::string_view with_own_cache{};
  std::string_view with_preload{};
  std::string_view with_gpu{};
};

constexpr std::string_view kBudget = "By default the caches may pin 3/4 of ulimit -l.";
constexpr std::string_view kMaxPinned = "Raise that, or PINWATCH_MAX_PINNED.";
constexpr std::string_view kMaxGpu = "GPU memory has PINWATCH_MAX_GPU.";

// In the order of trace::Reason.
constexpr auto kExplanations = std::to_array<Explanation>({
    {"it was registered with remote rights",
     "The preload pins a buffer once only if it is registered again, and the device has windows. "
     "PINWATCH_SUMMARY=1 shows whether it did. Otherwise keep the registration, or use --linger if "
     "a key may outlive ibv_dereg_mr."},
    {"it was registered with other flags or another iova, or not by ibv_reg_mr",
     "Keep the registration. The preload caches only ibv_reg_mr with plain access flags."},
    {"fork protection is on",
     "From Linux 5.13 it is not needed. Unset RDMAV_FORK_SAFE and IBV_FORK_SAFE, and do not call "
     "ibv_fork_init."},
    {"no event source can watch it",
     "Run pinwatch doctor, which says how to get a better monitoring mode. Private anonymous "
     "memory is the easiest to watch."},
    {"it is device memory, or has no access rights", "Register it once, and keep the registration.",
     "", "",
     "GPU memory is cached only with PINWATCH_GPU=cuda, and neither if it is managed nor if the "
     "range leaves its allocation."},
    {"it is a mapping of a file on a disk", "Use anonymous memory, or keep one registration.",
     "If no other process truncates the file, open the cache with PINWATCH_CACHE_DISK_FILES."},
    {"it is larger than a limit of the cache", kBudget,
     "Raise the cache's max_pinned_bytes and max_region_bytes.", kMaxPinned, kMaxGpu},
    {"its mapping was changing meanwhile",
     "Keep the buffers in a mapping of their own, in which no other thread unmaps or discards."},
    {"the cache was full", kBudget, "Raise the cache's max_pinned_bytes and max_regions.",
     kMaxPinned, kMaxGpu},
    {"PINWATCH_STRICT is set", "Unset it, unless the program unmaps by raw system calls."},
    {"the hooks are off or not trusted", "Run pinwatch doctor, which says why."},
    {"cached memory was once unmapped by a raw system call",
     "Unmap through libc. Such an unmap is an event with the source kernel."},
    {"the buffer is on a thread's stack or in a library's data",
     "This is from an older pinwatch. Such a hit no longer asks the kernel."},
    {"the buffer's pages had been given to free, in a heap that glibc may unmap",
     "This is from an older pinwatch. Such a hit no longer asks the kernel."},
    {"not every call that frees GPU memory is intercepted",
     "This is from an older pinwatch. Every hit on GPU memory now asks the driver."},
    {"it is shared memory, which another process can truncate unseen",
     "Register the whole pool once and keep that, or load the kernel module.",
     "If nobody truncates the memory, open the cache with PINWATCH_CACHE_SHARED_MEMORY."},
});
static_assert(kExplanations.size() == trace::kReasons.size());

// If no cache is known, it may be either.
std::string advice_of(const Explanation& explanation, Slowdowns::Uses uses) {
  std::string advice(explanation.advice);
  for (const auto& [applies, more] :
       {std::pair(uses.preloads_cache || !uses.own_cache, explanation.with_preload),
        std::pair(uses.own_cache || !uses.preloads_cache, explanation.with_own_cache),
        std::pair(uses.gpu, explanation.with_gpu)}) {
    if (applies && !more.empty()) advice.append(" ").append(more);
  }
  return advice;
}

}  // namespace

// Without PINWATCH_GPU, a GPU's memory is known only as a device's.
void Slowdowns::note_use(const Event& event) {
  uses.gpu |= event.registration.is_on_gpu() ||
              (event.type == Type::kSlowdown && event.reason == Reason::kDeviceMemory);
  const trace::Kind kind = event.registration.kind;
  if (event.type != Type::kRegistration ||
      (kind != trace::Kind::kPinned && kind != trace::Kind::kOdp)) {
    return;
  }
  (event.cost.inner ? uses.preloads_cache : uses.own_cache) = true;
}

void Slowdowns::add(Reason reason, uint64_t count, const Stack& stack) {
  if (static_cast<size_t>(reason) >= by_reason_.size()) return;
  Count& known = by_reason_.at(static_cast<size_t>(reason));
  add_at_most(known.count, count);
  if (known.first_at.empty()) known.first_at = stack;
}

std::vector<Slowdown> Slowdowns::conclude(bool registers_again) const {
  std::array<size_t, trace::kReasons.size()> order{};
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](size_t one, size_t other) {
    return by_reason_.at(one).count > by_reason_.at(other).count;
  });
  std::vector<Slowdown> slowdowns;
  for (const size_t index : order) {
    const auto reason = static_cast<Reason>(index);
    const auto& [count, first_at] = by_reason_.at(index);
    if (count == 0 || (reason <= Reason::kForkProtection && !registers_again)) continue;
    const char* what = reason >= Reason::kStrict && reason <= Reason::kFreed
                           ? "a hit had to ask the kernel"
                           : "memory was not cached";
    if (reason == Reason::kEvicted) what = "a miss evicted cached memory";
    if (reason == Reason::kGpuNotIntercepted) what = "a hit had to ask the GPU's driver";
    slowdowns.push_back({fmt::format("{} {}, because {}", what, counted(count, "time"),
                                     kExplanations.at(index).because),
                         first_at, advice_of(kExplanations.at(index), uses)});
  }
  return slowdowns;
}

}  // namespace pinwatch::tool
