// Tests whether the program's calls reach the hooks. Being loaded is not enough: libc comes first
// when we are opened late, and another library may define a symbol ahead of us.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/shm.h>

#include <algorithm>
#include <cstdlib>

#include "base/loader.h"
#include "hooks/rebinding.h"
#include "hooks/search_order.h"
#include "hooks/symbols.h"
#include "notifier/hooked_call.h"

namespace pinwatch::hooks {
namespace {

// The definition that the program's calls reach.
template <class Function = void>
Function* in_effect(std::string_view name) {
  return reinterpret_cast<Function*>(search_order::first_definition(name));
}

// Calls that the kernel refuses, or that change nothing, but that make a HookedCall all the same.
struct Trial {
  Symbol symbol;
  long first, second, third, fourth;
};
constexpr auto kTrials = std::to_array<Trial>({
    {"mmap", 1, 0, PROT_NONE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS},
    {"mmap64", 1, 0, PROT_NONE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS},
    {"munmap", 1, 0, 0, 0},
    {"mremap", 1, 0, 0, 0},
    {"madvise", 1, 0, MADV_DONTNEED, 0},
    {"posix_madvise", 1, 0, MADV_FREE, 0},
    {"process_madvise", -1, 0, 0, MADV_DONTNEED},
    {"brk", 0, 0, 0, 0},
    {"sbrk", 0, 0, 0, 0},
    {"shmat", -1, 1, SHM_REMAP, 0},
    {"shmdt", 1, 0, 0, 0},
    {"remap_file_pages", 1, 0, 1, 0},
    {"truncate", 1, -1, 0, 0},
    {"truncate64", 1, -1, 0, 0},
    {"ftruncate", -1, -1, 0, 0},
    {"ftruncate64", -1, -1, 0, 0},
    {"fallocate", -1, 0, 0, 0},
    {"fallocate64", -1, 0, 0, 0},
    {"syscall", SYS_munmap, 1, 0, 0},
});

// What stands in front of us may still pass the call on, as tcmalloc does through syscall().
bool reaches_a_hook(const Trial& trial) {
  void* function = in_effect(kSymbols[trial.symbol.index()]);
  if (in_pinwatch(function)) return true;
  if (function == nullptr || in_glibc(function)) return false;
  const auto make_call = [](const void* argument) {
    const auto& call = *static_cast<const Trial*>(argument);
    in_effect<long(long, ...)>(kSymbols[call.symbol.index()])(call.first, call.second, call.third,
                                                              call.fourth, 0L, 0L);
  };
  return notifier::reaches_a_hooked_call(make_call, &trial);
}

bool free_reaches_a_hook(void (*give_back)(void*)) {
  constexpr size_t kBytes = 16;
  void* block = in_effect<void*(size_t)>("malloc")(kBytes);
  return block != nullptr &&
         notifier::reaches_note_free(Range::clamped(address_of(block), kBytes), give_back);
}

bool hooks_glibc_allocator() {
  return free_reaches_a_hook(in_effect<void(void*)>("free")) &&
         free_reaches_a_hook([](void* block) {
           // glibc frees a block that is resized to nothing.
           std::free(in_effect<void*(void*, size_t)>("realloc")(block, 0));
         });
}

// jemalloc, mimalloc and tcmalloc unmap pages through libc's symbols. Others, such as those of the
// sanitizers, make raw system calls.
bool allocator_calls_symbols() {
  const link_map* allocator = object_at(in_effect("posix_memalign"));
  constexpr std::array kMarks{"mallctl", "mi_malloc", "tc_malloc"};
  return allocator != nullptr && std::any_of(kMarks.begin(), kMarks.end(), [&](const char* name) {
           return object_at(in_effect(name)) == allocator;
         });
}

// Empty if the allocator is linked into something else, whose calls would look like its own.
Range code_of_allocator() {
  dl_find_object found{};
  if (_dl_find_object(in_effect("posix_memalign"), &found) != 0) return {};
  std::string_view name = found.dlfo_link_map->l_name;
  name.remove_prefix(name.rfind('/') + 1);
  const bool is_alone = name.starts_with("libjemalloc") || name.starts_with("libmimalloc") ||
                        name.starts_with("libtcmalloc");
  return is_alone ? Range{address_of(found.dlfo_map_start), address_of(found.dlfo_map_end)}
                  : Range{};
}

notifier::HookEffect test_hooks() {
  notifier::HookEffect effect;
  effect.symbols = std::all_of(kTrials.begin(), kTrials.end(), reaches_a_hook);
  effect.glibc_free = effect.symbols && hooks_glibc_allocator();
  effect.allocator = effect.glibc_free || allocator_calls_symbols();
  effect.trims = in_pinwatch(in_effect("malloc_trim"));
  if (effect.allocator && !effect.glibc_free) effect.allocator_code = code_of_allocator();
  if (!effect.symbols) {
    effect.glibc_free = in_glibc(in_effect("posix_memalign"));
    effect.allocator |= effect.glibc_free;
    effect.start_rebinding = start_rebinding;
    effect.rebind_new_objects = rebind_new_objects;
  } else if (effect.glibc_free) {
    effect.rebind_deep_objects = rebind_deep_objects;
  } else {
    // Such objects use glibc's allocator beside the program's, and our free cannot serve both.
    effect.rebind_deep_objects = [] { return notifier::Rebound::kNotAll; };
  }
  return effect;
}

[[gnu::constructor]] void load() { notifier::set_hook_test(test_hooks); }

}  // namespace
}  // namespace pinwatch::hooks
