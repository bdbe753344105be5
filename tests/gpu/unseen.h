// Calls of the driver that pass the hooks by.
#pragma once

#include "base/linux/descriptor.h"
#include "base/loader/loaded_object.h"
#include "tests/gpu/fixture.h"

namespace pinwatch::test::cuda {

// The hooks are in the driver's table of symbols, so this reads the table in the driver's file.
inline void* drivers_own(const char* name) {
  link_map* loaded = nullptr;
  must(dlinfo(driver(), RTLD_DI_LINKMAP, &loaded) == 0, "dlinfo");
  static char* const file = [&] {
    const Descriptor opened = Descriptor::open(loaded->l_name, O_RDONLY);
    return map(nullptr, static_cast<size_t>(lseek(opened.get(), 0, SEEK_END)), MAP_PRIVATE,
               opened.get(), PROT_READ);
  }();
  const auto* const header = reinterpret_cast<const Elf64_Ehdr*>(file);
  const std::span segments(reinterpret_cast<const Elf64_Phdr*>(file + header->e_phoff),
                           header->e_phnum);
  link_map unloaded{};
  unloaded.l_addr = address_of(file);
  unloaded.l_ld = reinterpret_cast<Elf64_Dyn*>(
      file + std::ranges::find(segments, PT_DYNAMIC, &Elf64_Phdr::p_type)->p_offset);
  return pointer_to(loaded->l_addr + LoadedObject(unloaded).code_of(name).start - address_of(file));
}

// A function of the driver that no hook knows of, so that the library cannot find out either.
template <class... Arguments>
int call_unseen(const char* name, Arguments... arguments) {
  return reinterpret_cast<int (*)(Passed<Arguments>...)>(drivers_own(name))(
      static_cast<Passed<Arguments>>(arguments)...);
}

}  // namespace pinwatch::test::cuda
