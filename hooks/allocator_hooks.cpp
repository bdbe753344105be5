// free, realloc and malloc_trim. They matter only in front of glibc's allocator, whose own munmap,
// brk and madvise reach no hook. In front of any other they just forward, unless the sanitizer
// is on.
#include <malloc.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>

#include "base/glibc_chunk.h"
#include "base/program_break.h"
#include "hooks/calls.h"
#include "notifier/hook_status.h"

namespace pinwatch::hooks {
namespace {

using Free = void(void*) noexcept;
using Realloc = void*(void*, size_t);

using Chunk = GlibcChunk;

// For a block inside a heap. The call may lower the break, which a full trace shows.
template <class Call>
void give_to_heap(Chunk chunk, Call call) {
  if (notifier::followed_pages.overlaps(chunk.bytes())) {
    notifier::note_free(chunk.bytes(), chunk.is_in_thread_arena());
  }
  if (!trace::wants_all_changes()) return call();
  const uintptr_t before = end_of_break_heap();
  call();
  notifier::note_unhooked_unmap({end_of_break_heap(), before});
}

void distrust_the_hooks() {
  if (notifier::hooks_wanted()) notifier::note_bypass();
}

// Another allocator's blocks may have nothing in front of them, and its unmaps reach no hook.
bool is_glibcs(Symbol symbol, const void* block) {
  if (block == nullptr || !next_is_glibc(symbol)) return false;
  if (!glibc_is_overridden()) return true;
  distrust_the_hooks();
  return false;
}

// The trial at start-up sees no such block if glibc makes none at that time.
Range mapping_of(Chunk chunk) {
  const Range pages = chunk.mapping();
  if (pages.empty()) distrust_the_hooks();
  return pages;
}

[[gnu::noinline]] void free_mapping(Free* next_free, void* block, Range pages) {
  notifier::HookedCall hooked(pages);
  hooked.expect(pages, PINWATCH_UNMAPPED);
  if (sanitizer != nullptr) sanitizer->before_unmap({address_of(block), pages.end}, PINWATCH_FREED);
  call_out(next_free, block);
  hooked.confirm(pages, PINWATCH_UNMAPPED);
}

void* remap_block(Realloc* next_realloc, void* block, size_t size, Range pages) {
  const uint32_t cause = size == 0 ? PINWATCH_UNMAPPED : PINWATCH_MOVED;
  notifier::HookedCall hooked(pages);
  hooked.expect(pages, cause);
  void* result = call_out(next_realloc, block, size);
  if (result == block) {
    hooked.note_resized(Chunk(result).mapping());
    hooked.confirm(pages.after(Chunk(result).mapping()), PINWATCH_UNMAPPED);
  } else if (result != nullptr || size == 0) {
    hooked.confirm(pages, cause);
  }
  return result;
}

[[gnu::noinline]] void* resize_mapping(Realloc* next_realloc, void* block, size_t size,
                                       Range pages) {
  void* result = remap_block(next_realloc, block, size, pages);
  if (result != nullptr && Chunk(result).has_own_mapping()) {
    after_remap(pages, Chunk(result).mapping());
  }
  return result;
}

[[gnu::noinline]] void free_with_care(Symbol symbol, void* block,
                                      const Sanitizer* asked = sanitizer) noexcept {
  auto* next_free = next<Free>(symbol);
  const bool of_glibc = is_glibcs(symbol, block);
  if (of_glibc && Chunk(block).has_own_mapping()) {
    return free_mapping(next_free, block, mapping_of(Chunk(block)));
  }
  if (asked != nullptr && block != nullptr && asked->keeps_block(block)) return;
  if (!of_glibc) return next_free(block);
  give_to_heap(Chunk(block), [&] { next_free(block); });
}

// Nearly every block is unwatched, and goes to the next free by a tail call.
[[gnu::always_inline]] inline void free_block(Symbol symbol, void* block) {
  if (PINWATCH_CHECKS) checks::before_allocation();
  auto* next_free = next_if_known<Free>(symbol);
  const auto matters = [](Chunk chunk) {
    return chunk.has_own_mapping() || !notifier::followed_pages.surely_lacks(chunk.bytes()) ||
           trace::wants_all_changes();
  };
  if (next_free == nullptr || sanitizer != nullptr ||
      (block != nullptr && next_is_glibc(symbol) &&
       (glibc_is_overridden() || matters(Chunk(block))))) [[unlikely]] {
    return free_with_care(symbol, block);
  }
  next_free(block);
}

// As realloc may always do. The old block then goes where a freed one does.
[[gnu::noinline]] void* copy_and_free(void* block, size_t old_size, size_t size) {
  void* const copy = std::malloc(size);
  if (copy == nullptr) return nullptr;
  std::memcpy(copy, block, std::min(old_size, size));
  free_with_care("free", block);
  return copy;
}

void* resize_block(Symbol symbol, void* block, size_t size) {
  if (sanitizer != nullptr && block != nullptr) [[unlikely]] {
    const size_t old_size = sanitizer->before_realloc(block);
    if (old_size != 0 && size != 0) return copy_and_free(block, old_size, size);
  }
  auto* next_realloc = next<Realloc>(symbol);
  if (!is_glibcs(symbol, block)) return next_realloc(block, size);
  const Chunk chunk(block);
  if (chunk.has_own_mapping()) return resize_mapping(next_realloc, block, size, mapping_of(chunk));
  void* result = nullptr;
  give_to_heap(chunk, [&] { result = next_realloc(block, size); });
  return result;
}

}  // namespace

void free_at_once(void* block) { free_with_care("free", block, nullptr); }

// NOLINTBEGIN(bugprone-reserved-identifier): the names are glibc's
extern "C" {

PINWATCH_EXPORT void free(void* block) noexcept { free_block("free", block); }

PINWATCH_EXPORT void __libc_free(void* block) noexcept { free_block("__libc_free", block); }

PINWATCH_EXPORT void* realloc(void* block, size_t size) noexcept {
  return resize_block("realloc", block, size);
}

PINWATCH_EXPORT void* __libc_realloc(void* block, size_t size) noexcept {
  return resize_block("__libc_realloc", block, size);
}

PINWATCH_EXPORT int malloc_trim(size_t pad) noexcept {
  const notifier::HeapTrim trim;
  return next<int(size_t)>("malloc_trim")(pad);
}

// In a build with checks, the linker sends our own calls of malloc and operator new here.
#if PINWATCH_CHECKS
void* __real_malloc(size_t size);
void* __real__Znwm(size_t size);
void* __wrap_malloc(size_t size) { return checks::before_allocation(), __real_malloc(size); }
void* __wrap__Znwm(size_t size) { return checks::before_allocation(), __real__Znwm(size); }
#endif

}  // extern "C"
// NOLINTEND(bugprone-reserved-identifier)

}  // namespace pinwatch::hooks
