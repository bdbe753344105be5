#include "hooks/search_order.h"

#include <gnu/libc-version.h>

#include "base/loader.h"
#include "hooks/loaded_object.h"
#include "notifier/hook_status.h"

namespace pinwatch::hooks::search_order {
namespace {

template <class Accept>
void* find_from(const link_map* object, std::string_view name, Accept accept) {
  if (object == nullptr || precedes(glibc(), *object)) return nullptr;
  for (const link_map* const end = glibc().l_next; object != end; object = object->l_next) {
    void* function = accept(*object) ? LoadedObject(*object).definition(name) : nullptr;
    if (function != nullptr) return function;
  }
  return nullptr;
}

bool any_object(const link_map& /*object*/) { return true; }

}  // namespace

const link_map& glibc() { return *object_at(gnu_get_libc_version()); }

const link_map& program() {
  const link_map* object = &glibc();
  while (object->l_prev != nullptr) object = object->l_prev;
  return *object;
}

const link_map& this_library() { return *object_of(&any_object); }

bool precedes(const link_map& first, const link_map& second) {
  const auto depth = [](const link_map& object) {
    size_t steps = 0;
    for (const link_map* other = &glibc(); other != nullptr; other = other->l_prev) {
      ++steps;
      if (other == &object) return steps;
    }
    return size_t{0};  // it comes after glibc
  };
  return depth(first) > depth(second);
}

void* first_definition(std::string_view name) { return find_from(&program(), name, any_object); }

void* definition_after(const link_map& object, std::string_view name) {
  return precedes(object, glibc()) ? find_from(object.l_next, name, any_object) : nullptr;
}

void* in_glibc(std::string_view name) { return LoadedObject(glibc()).definition(name); }

bool only_hooks_follow(std::string_view name) {
  const link_map* const notifier = object_of(&notifier::set_hook_test);
  const auto is_not_ours = [&](const link_map& object) { return &object != notifier; };
  return find_from(this_library().l_next, name, is_not_ours) == in_glibc(name);
}

}  // namespace pinwatch::hooks::search_order
