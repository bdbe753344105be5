#include "base/loader/search_order.h"

#include <gnu/lib-names.h>
#include <gnu/libc-version.h>

#include <array>

#include "base/loader/loaded_object.h"
#include "base/loader/loader.h"
#include "base/loader/loader_lock.h"

namespace pinwatch::search_order {
namespace {

void* find_between(const link_map* object, const link_map* end, std::string_view name,
                   bool (*accept)(const link_map&) = nullptr) {
  for (; object != end; object = object->l_next) {
    void* const function = LoadedObject(*object).definition(name);
    if (function != nullptr && (accept == nullptr || accept(*object))) return function;
  }
  return nullptr;
}

// glibc is found at load, because object_by_loader() may wait for another thread's dlopen.
[[gnu::constructor(101)]] void load() { glibc(); }

}  // namespace

const link_map& glibc() {
  return *remembered([] { return object_by_loader(gnu_get_libc_version()); });
}

const link_map& program() {
  const link_map* object = &glibc();
  while (object->l_prev != nullptr) object = object->l_prev;
  return *object;
}

bool precedes(const link_map& first, const link_map& second) {
  const auto is_one = [&](const link_map& object) {
    return &object == &first || &object == &second || &object == &glibc();
  };
  return &first != &second && find_object(is_one) == &first;
}

// The loader is in the list as a dependency of libc, after all of the program's own.
bool was_loaded_with_program(const link_map& object) {
  return &object == find_object([&](const link_map& other) {
    return &other == &object || LoadedObject(other).has_soname(LD_SO);
  });
}

void* first_definition(std::string_view name) {
  return find_between(&program(), glibc().l_next, name);
}

void* definition_after(const link_map& object, std::string_view name) {
  return precedes(object, glibc()) ? find_between(object.l_next, glibc().l_next, name) : nullptr;
}

void* successor(std::string_view name) {
  void* const later = find_between(own_object().l_next, nullptr, name);
  return later != nullptr ? later : first_definition(name);
}

void* in_global_scope(std::string_view name) {
  const StableList list;
  return find_between(own_object().l_next, nullptr, name, [](const link_map& object) {
    return was_loaded_with_program(object) || is_in_global_scope(object);
  });
}

// Breadth first, through the dependencies.
void* in_scope_of(const link_map& object, std::string_view name) {
  const StableList list;
  std::array<const link_map*, 128> scope{&object};
  auto* end = scope.begin() + 1;
  for (auto* next = scope.begin(); next != end; ++next) {
    const LoadedObject tables(**next);
    if (void* const function = tables.definition(name)) return function;
    for (const link_map* other = &program(); other != nullptr; other = other->l_next) {
      if (end != scope.end() && tables.is_or_needs(LoadedObject(*other)) &&
          std::find(scope.begin(), end, other) == end) {
        *end++ = other;
      }
    }
  }
  return nullptr;
}

void* definition_for(const void* caller, std::string_view name) {
  if (void* const global = in_global_scope(name)) return global;
  const link_map* const object = object_of(caller);
  void* const linked = object != nullptr ? in_scope_of(*object, name) : nullptr;
  if (linked != nullptr && object_of(linked) != &own_object()) return linked;
  const StableList list;
  return find_between(own_object().l_next, nullptr, name);
}

}  // namespace pinwatch::search_order
