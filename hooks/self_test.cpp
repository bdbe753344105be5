// Tests whether the program's calls reach the hooks. Being loaded is not enough: libc comes first
// when we are opened late, and another library may define a symbol ahead of us.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/shm.h>

#include <algorithm>
#include <cstdlib>

#include "base/glibc_chunk.h"
#include "base/loader.h"
#include "base/loader_lock.h"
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

bool is_hook(std::string_view name) { return is_pinwatch(object_of(in_effect(name))); }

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
  const std::string_view name = kSymbols[trial.symbol.index()];
  void* function = in_effect(name);
  if (function == nullptr || function == search_order::in_glibc(name)) return false;
  if (is_hook(name)) return true;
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

// Through glibc's own functions, so that no hook reads a block that it may misread.
bool knows_its_chunks() {
  const auto own = []<class Function>(const char* name, Function*& function) {
    function = reinterpret_cast<Function*>(search_order::in_glibc(name));
  };
  Allocator glibc{};
  own("malloc", glibc.allocate);
  own("realloc", glibc.resize);
  own("free", glibc.give_back);
  return !glibc_is_overridden() && has_glibc_chunks(glibc);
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
  const link_map* allocator = object_of(in_effect("posix_memalign"));
  constexpr std::array kMarks{"mallctl", "mi_malloc", "tc_malloc"};
  return allocator != nullptr && std::any_of(kMarks.begin(), kMarks.end(), [&](const char* name) {
           return object_of(in_effect(name)) == allocator;
         });
}

// Empty if the allocator is linked into something else, whose calls would look like its own.
Range code_of_allocator() {
  const ObjectLookups lookups;
  const auto found =
      lookups.allowed() ? object_around(in_effect("posix_memalign")) : ObjectExtent{};
  if (found.object == nullptr) return {};
  const std::string_view name = file_name_in(found.object->l_name);
  const bool is_alone = name.starts_with("libjemalloc") || name.starts_with("libmimalloc") ||
                        name.starts_with("libtcmalloc");
  return is_alone ? found.extent : Range{};
}

notifier::HookEffect test_hooks() {
  notifier::HookEffect effect;
  // Before glibc 2.34, a program that is linked with -ldl or -lpthread ahead of us bypasses these.
  effect.symbols = !search_order::glibc_comes_first("dlopen") &&
                   !search_order::glibc_comes_first("pthread_create") &&
                   std::all_of(kTrials.begin(), kTrials.end(), reaches_a_hook);
  effect.glibc_free = effect.symbols && hooks_glibc_allocator() && knows_its_chunks();
  effect.allocator = effect.glibc_free || allocator_calls_symbols();
  effect.look_ups = !search_order::glibc_comes_first("dlopen") && is_hook("dlsym") &&
                    is_hook("dlvsym") && search_order::only_hooks_follow("dlsym");
  effect.trims = is_hook("malloc_trim");
  if (effect.allocator && !effect.glibc_free) effect.allocator_code = code_of_allocator();
  if (!effect.symbols) {
    effect.glibc_free = in_effect("posix_memalign") == search_order::in_glibc("posix_memalign") &&
                        knows_its_chunks();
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
