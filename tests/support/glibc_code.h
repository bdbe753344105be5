#pragma once

#include <dlfcn.h>
#include <gnu/libc-version.h>
#include <link.h>

#include <fstream>
#include <string>

#include "tests/support/memory.h"

namespace pinwatch::test {

// A patcher may have come before main, so only glibc's file shows what the code was.
inline bool glibcs_code_is_changed() {
  Dl_info loaded{};
  must(dladdr(gnu_get_libc_version(), &loaded) != 0, "dladdr");
  const auto* header = static_cast<const Elf64_Ehdr*>(loaded.dli_fbase);
  const auto* segment = pointer_to<Elf64_Phdr>(address_of(header) + header->e_phoff);
  while (segment->p_type != PT_LOAD || (segment->p_flags & PF_X) == 0) ++segment;
  std::string on_disk(segment->p_filesz, '\0');
  std::ifstream file(loaded.dli_fname);
  file.seekg(static_cast<std::streamoff>(segment->p_offset));
  must(file.read(on_disk.data(), std::ssize(on_disk)).good(), "reading glibc's file");
  return std::string_view(pointer_to<char>(address_of(header) + segment->p_vaddr),
                          on_disk.size()) != on_disk;
}

}  // namespace pinwatch::test
