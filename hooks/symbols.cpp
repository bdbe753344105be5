#include "hooks/symbols.h"

#include <gnu/libc-version.h>

#include "base/loader.h"
#include "hooks/search_order.h"
#include "notifier/hook_status.h"

namespace pinwatch::hooks {
namespace {

[[gnu::constructor]] void resolve_all() {
  for (size_t index = 0; index < kSymbols.size(); ++index) resolve(index);
}

}  // namespace

constinit std::array<Successor, kSymbols.size()> successors;

const void* in_glibc_for_certain() { return gnu_get_libc_version(); }

bool in_glibc(const void* function) { return object_at(function) == &search_order::glibc(); }

bool in_pinwatch(const void* function) {
  const link_map* object = object_at(function);
  return object == object_of(&resolve) || object == object_of(&notifier::set_hook_test);
}

void* resolve(size_t index) {
  const std::string_view name = kSymbols[index];
  void* function = search_order::definition_after(search_order::this_library(), name);
  // After libc, a hook stands in for what the program calls. That may be the preload's own hook.
  if (function == nullptr) function = search_order::first_definition(name);
  set_successor(index, function);
  return function;
}

void set_successor(size_t index, void* function) {
  successors[index].is_glibc.store(in_glibc(function), std::memory_order_relaxed);
  successors[index].function.store(function, std::memory_order_release);
}

}  // namespace pinwatch::hooks
