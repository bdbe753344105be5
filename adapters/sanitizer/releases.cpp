// What the sanitizer does when the program gives memory up.
#include "adapters/sanitizer/releases.h"

#include "adapters/preload.h"
#include "adapters/sanitizer/keys.h"
#include "adapters/sanitizer/quarantine.h"
#include "adapters/sanitizer/transfers.h"
#include "notifier/gpu/gpu.h"
#include "trace/trace.h"

namespace pinwatch::sanitizer {
namespace {

size_t (*usable_size)(void* block) = nullptr;
bool is_glibcs_allocator = false;

// The block that the thread's free is giving back to the allocator, which may unmap it.
PINWATCH_THREAD_LOCAL Range being_freed;

Range bytes_of(void* block) {
  return Range::clamped(untagged(address_of(block)),
                        usable_size != nullptr ? usable_size(block) : 0);
}

// Reports a transfer that is in flight there. Otherwise returns whether the quarantine wants the
// bytes. After an error the transfer goes on as it would without pinwatch, so that one bug gives
// one error.
bool check(Range bytes, uint32_t cause, const char* call = "") {
  if (!may_matter(bytes)) return false;
  std::optional<trace::Event> error;
  {
    const Locked locked(kHookTimeout);
    if (!locked) return false;
    error = release_transfers_in(bytes);
    if (!error) return quarantine::would_take(bytes);
    for_each_key(bytes, [](const Key& key) {
      if (key.guard != nullptr) key.guard->never_revoke();
    });
  }
  error->facts.call = trace::CallName(call);
  report_release(error, cause);
  return false;
}

void before_unmap(Range pages) {
  const bool is_free = !being_freed.empty() && pages.contains(being_freed);
  const Range bytes = is_free ? being_freed : pages;
  const uint32_t cause = is_free ? PINWATCH_FREED : PINWATCH_UNMAPPED;
  if (check(bytes, cause)) quarantine::keep_pages(bytes, cause);
}

[[gnu::constructor]] void load() {
  const auto at_load = Settings::from_environment();  // the program may still set the others
  if (!at_load.sanitize || at_load.error != nullptr) return;
  if (!trace::active()) {
    return trace::log("PINWATCH_SANITIZE does nothing without PINWATCH_TRACE or the tool");
  }
  // An allocator that lacks the function would leave its blocks to glibc's.
  const link_map* const allocator = object_of(search_order::first_definition("malloc"));
  void* const function = search_order::first_definition("malloc_usable_size");
  if (object_of(function) == allocator) {
    usable_size = reinterpret_cast<decltype(usable_size)>(function);
  }
  is_glibcs_allocator = allocator == &search_order::glibc();
  if (object_of(search_order::first_definition("free")) == &search_order::glibc()) {
    trace::log("PINWATCH_SANITIZE checks free only with libpinwatch-sanitizer.so in LD_PRELOAD");
  }
  hooks::extensions.before_unmap = before_unmap;
  hooks::extensions.before_release = [](Range pages, uint32_t cause) { check(pages, cause); };
  notifier::gpu::set_before_release(
      [](Range bytes, uint32_t cause, const char* call) { check(bytes, cause, call); });
}

[[gnu::destructor]] void unload() {
  if (preload::sanitizes()) quarantine::empty();
}

}  // namespace

// In the word before a block, glibc sets bit 1 if the block has a mapping of its own. Such a block
// is left to the hook of munmap, so that its address is reused as it would be without pinwatch.
void free_block(void* block, Free* next) {
  if (block == nullptr || !preload::sanitizes()) return next(block);
  const SavedErrno saved;
  const Range bytes = bytes_of(block);
  if (is_glibcs_allocator && (static_cast<const size_t*>(block)[-1] & 2) != 0) {
    being_freed = bytes;
    next(block);
    being_freed = {};
  } else if (!check(bytes, PINWATCH_FREED) || !quarantine::keep_block(block, bytes, next)) {
    next(block);
  }
}

size_t before_realloc(void* block) {
  if (block == nullptr || !preload::sanitizes()) return 0;
  const Range bytes = bytes_of(block);
  return check(bytes, trace::kReallocated) ? bytes.size() : 0;
}

}  // namespace pinwatch::sanitizer
