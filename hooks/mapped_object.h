// An object of which the loader has just mapped a segment. The loader has not looked at its tables
// yet, and none of its code has run. Each result points into the room that the caller gives.
#pragma once

#include "base/loader/loaded_object.h"
#include "hooks/system_call.h"

namespace pinwatch::hooks {

// Without the folder. It is empty without /proc.
std::string_view name_of_mapped_file(const SystemCall& mmap_call, std::span<char> room);

// Nothing unless all of the object's segments are mapped now.
std::optional<LoadedObject> object_completed_by(const SystemCall& mmap_call, uintptr_t address,
                                                std::span<Elf64_Phdr> room);

}  // namespace pinwatch::hooks
