#include "hooks/search_order.h"

#include <gnu/lib-names.h>
#include <gnu/libc-version.h>

#include <array>

#include "base/loader.h"
#include "hooks/loaded_object.h"
#include "notifier/hook_status.h"

namespace pinwatch::hooks::search_order {
namespace {

// Each of these is first called at start-up or from our constructor, so no object goes meanwhile.
template <size_t kIndex>
const link_map* split_off_part() {
  constexpr std::array<std::string_view, 3> kNames{LIBDL_SO, LIBPTHREAD_SO, LD_SO};
  static constinit RememberedObject part;
  return part.get([&] {
    const link_map* object = &program();
    while (object != nullptr && !LoadedObject(*object).has_soname(kNames[kIndex])) {
      object = object->l_next;
    }
    return object;
  });
}

// The part of glibc that has the function. It is libc if none has.
const link_map& home_of(std::string_view name) {
  for (const link_map* part : {&glibc(), split_off_part<0>(), split_off_part<1>()}) {
    if (part != nullptr && LoadedObject(*part).definition(name) != nullptr) return *part;
  }
  return glibc();
}

// If we come before libc, our own dependencies were loaded with the program too, and so was all
// that lies before them.
template <class Accept>
void* find_from(const link_map* object, std::string_view name, Accept accept) {
  const link_map& home = home_of(name);
  const bool goes_past_libc = precedes(this_library(), glibc()) && precedes(glibc(), home);
  if (object == nullptr || precedes(glibc(), *object)) return nullptr;
  for (const link_map* const end = (goes_past_libc ? home : glibc()).l_next; object != end;
       object = object->l_next) {
    void* function = accept(*object) ? LoadedObject(*object).definition(name) : nullptr;
    if (function != nullptr) return function;
  }
  return LoadedObject(home).definition(name);
}

bool any_object(const link_map& /*object*/) { return true; }

[[gnu::constructor(101)]] void load() {
  notifier_library();
  is_glibc(&program());
}

}  // namespace

const link_map& glibc() {
  static constinit RememberedObject libc;
  return *libc.get([] { return object_of(gnu_get_libc_version()); });
}

const link_map& program() {
  const link_map* object = &glibc();
  while (object->l_prev != nullptr) object = object->l_prev;
  return *object;
}

const link_map& this_library() { return own_object(); }

const link_map& notifier_library() {
  static constinit RememberedObject library;
  return *library.get([] { return object_of(&notifier::set_hook_test); });
}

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

void* in_glibc(std::string_view name) { return LoadedObject(home_of(name)).definition(name); }

bool is_glibc(const link_map* object) {
  return object != nullptr && (object == &glibc() || object == split_off_part<0>() ||
                               object == split_off_part<1>() || object == split_off_part<2>());
}

bool glibc_comes_first(std::string_view name) { return precedes(home_of(name), this_library()); }

bool may_be_called_by_wrapper(std::string_view name) {
  return precedes(glibc(), this_library()) && precedes(glibc(), home_of(name)) &&
         first_definition(name) != in_glibc(name);
}

bool only_hooks_follow(std::string_view name) {
  const auto is_not_ours = [](const link_map& object) { return &object != &notifier_library(); };
  return find_from(this_library().l_next, name, is_not_ours) == in_glibc(name);
}

}  // namespace pinwatch::hooks::search_order
