// What the sanitizer does when the program gives memory up.
#include "adapters/preload.h"
#include "adapters/sanitizer/keys.h"
#include "adapters/sanitizer/quarantine.h"
#include "adapters/sanitizer/transfers.h"
#include "hooks/sanitizer.h"
#include "hooks/search_order.h"
#include "notifier/gpu.h"
#include "trace/trace.h"

namespace pinwatch::sanitizer {
namespace {

size_t (*usable_size)(void* block) = nullptr;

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

constexpr hooks::Sanitizer kSanitizer{
    .before_release = [](Range pages, uint32_t cause) { check(pages, cause); },
    .before_unmap =
        [](Range bytes, uint32_t cause) {
          if (check(bytes, cause)) quarantine::keep_pages(bytes, cause);
        },
    .keeps_block =
        [](void* block) {
          const SavedErrno saved;
          const Range bytes = bytes_of(block);
          return check(bytes, PINWATCH_FREED) && quarantine::keep_block(block, bytes);
        },
    .before_realloc =
        [](void* block) {
          const Range bytes = bytes_of(block);
          return check(bytes, trace::kReallocated) ? bytes.size() : 0;
        }};

[[gnu::constructor]] void load() {
  const auto at_load = Settings::from_environment();  // the program may still set the others
  if (!at_load.sanitize || at_load.error != nullptr) return;
  if (!trace::active()) {
    return sys::print_error("PINWATCH_SANITIZE does nothing without PINWATCH_TRACE or the tool");
  }
  // An allocator that lacks the function would leave its blocks to glibc's.
  void* const function = hooks::search_order::first_definition("malloc_usable_size");
  if (object_of(function) == object_of(hooks::search_order::first_definition("malloc"))) {
    usable_size = reinterpret_cast<decltype(usable_size)>(function);
  }
  hooks::sanitizer = &kSanitizer;
  notifier::gpu::set_before_release(
      [](Range bytes, uint32_t cause, const char* call) { check(bytes, cause, call); });
}

[[gnu::destructor]] void unload() {
  if (preload::sanitizes()) quarantine::empty();
}

}  // namespace
}  // namespace pinwatch::sanitizer
