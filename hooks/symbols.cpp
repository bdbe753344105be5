#include "hooks/symbols.h"

#include <gnu/libc-version.h>

#include "hooks/loaded_object.h"
#include "hooks/search_order.h"

namespace pinwatch::hooks {
namespace {

[[gnu::constructor]] void resolve_all() {
  for (size_t index = 0; index < kSymbols.size(); ++index) resolve(index);
}

}  // namespace

constinit std::array<Successor, kSymbols.size()> successors;
constinit std::atomic<void**> free_hook{nullptr};  // set_successor() pairs with next()

const void* in_glibc_for_certain() { return gnu_get_libc_version(); }

bool is_pinwatch(const link_map* object) {
  return object == &search_order::this_library() || object == &search_order::notifier_library();
}

void* resolve(size_t index) {
  const std::string_view name = kSymbols[index];
  void* function = search_order::definition_after(search_order::this_library(), name);
  // After libc, a hook stands in for what the program calls. That may be the preload's own hook.
  if (function == nullptr &&
      !search_order::precedes(search_order::this_library(), search_order::glibc())) {
    function = search_order::may_be_called_by_wrapper(name) ? search_order::in_glibc(name)
                                                            : search_order::first_definition(name);
  }
  set_successor(index, function);
  return function;
}

void set_successor(size_t index, void* function) {
  // The release that made the variable inert also moved dlsym into libc.
  if (is_allocator_symbol(kSymbols[index]) &&
      LoadedObject(search_order::glibc()).definition("dlsym") == nullptr) {
    free_hook.store(static_cast<void**>(search_order::first_definition("__free_hook")),
                    std::memory_order_relaxed);
  }
  const bool is_glibc = function != nullptr && function == search_order::in_glibc(kSymbols[index]);
  successors[index].is_glibc.store(is_glibc, std::memory_order_relaxed);
  successors[index].function.store(function, std::memory_order_release);
}

}  // namespace pinwatch::hooks
