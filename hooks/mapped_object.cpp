#include "hooks/mapped_object.h"

#include <sys/mman.h>

#include "base/linux/descriptor.h"
#include "base/loader/loader.h"

namespace pinwatch::hooks {

std::string_view name_of_mapped_file(const SystemCall& mmap_call, std::span<char> room) {
  const auto link = path_with("/proc/thread-self/fd/", static_cast<int>(mmap_call.arguments[4]));
  const long length = sys::call(SYS_readlinkat, AT_FDCWD, &link, room.data(), room.size());
  return file_name_in({room.data(), static_cast<size_t>(std::max(length, 0L))});
}

// The loader maps the segments in their order. On AArch64 it may then map the code once more, to
// guard its branch targets, which undoes what we have written there.
std::optional<LoadedObject> object_completed_by(const SystemCall& mmap_call, uintptr_t address,
                                                std::span<Elf64_Phdr> room) {
  constexpr long kGuardsBranchTargets = 0x10;  // PROT_BTI
  const auto [unused, length, protection, flags, file, offset] = mmap_call.arguments;
  Elf64_Ehdr header{};
  sys::call(SYS_pread64, file, &header, sizeof(header), 0);
  const auto segments = room.first(std::min<size_t>(header.e_phnum, room.size()));
  if (sys::call(SYS_pread64, file, segments.data(), segments.size_bytes(), header.e_phoff) <= 0) {
    return std::nullopt;
  }
  const bool is_code_again = (protection & kGuardsBranchTargets) != 0;
  const Elf64_Phdr* last = nullptr;
  for (const Elf64_Phdr& segment : segments) {
    if (segment.p_type == PT_LOAD && (!is_code_again || (segment.p_flags & PF_X) != 0)) {
      last = &segment;
    }
  }
  if (last == nullptr || round_down(last->p_offset, page_size()) != static_cast<size_t>(offset) ||
      ((last->p_flags & PF_W) != 0) != ((protection & PROT_WRITE) != 0)) {
    return std::nullopt;
  }
  return LoadedObject(address - round_down(last->p_vaddr, page_size()), segments);
}

}  // namespace pinwatch::hooks
