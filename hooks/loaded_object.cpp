#include "hooks/loaded_object.h"

#include <algorithm>
#include <array>

#include "base/loader.h"
#include "base/sys.h"

namespace pinwatch::hooks {
namespace {

// In the order of Slot::Kind.
#if defined(__x86_64__)
constexpr std::array<uint32_t, 3> kTypes{R_X86_64_JUMP_SLOT, R_X86_64_GLOB_DAT, R_X86_64_64};
#else
constexpr std::array<uint32_t, 3> kTypes{R_AARCH64_JUMP_SLOT, R_AARCH64_GLOB_DAT, R_AARCH64_ABS64};
#endif

bool is_named(const char* theirs, std::string_view name) {
  for (const char letter : name) {
    if (*theirs++ != letter) return false;
  }
  return *theirs == '\0';
}

const Elf64_Dyn* dynamic_section(const dl_phdr_info& info) {
  for (const Elf64_Phdr& segment : std::span(info.dlpi_phdr, info.dlpi_phnum)) {
    if (segment.p_type == PT_DYNAMIC) {
      return pointer_to<Elf64_Dyn>(info.dlpi_addr + segment.p_vaddr);
    }
  }
  return nullptr;
}

}  // namespace

LoadedObject::LoadedObject(const dl_phdr_info& info)
    : LoadedObject(info.dlpi_addr, dynamic_section(info), {info.dlpi_phdr, info.dlpi_phnum}) {}

LoadedObject::LoadedObject(const link_map& object) : LoadedObject(object.l_addr, object.l_ld, {}) {}

LoadedObject::LoadedObject(uintptr_t base, const Elf64_Dyn* dynamic,
                           std::span<const Elf64_Phdr> segments)
    : base_(base), segments_(segments), dynamic_(dynamic) {
  const auto value = [&](Elf64_Sxword tag) -> uintptr_t {
    for (const Elf64_Dyn* entry = dynamic_; entry != nullptr && entry->d_tag != DT_NULL; ++entry) {
      if (entry->d_tag == tag) return entry->d_un.d_val;
    }
    return 0;
  };
  // The loader has added the base, unless the section is read-only. The tables lie near the
  // section.
  const auto distance = [&](uintptr_t table) {
    return std::max(table, address_of(dynamic_)) - std::min(table, address_of(dynamic_));
  };
  const auto address = [&](Elf64_Sxword tag) {
    const uintptr_t found = value(tag);
    return found == 0 || distance(found) <= distance(base_ + found) ? found : base_ + found;
  };
  symbols_ = pointer_to<Elf64_Sym>(address(DT_SYMTAB));
  names_ = pointer_to<char>(address(DT_STRTAB));
  soname_ = value(DT_SONAME);
  versions_ = pointer_to<Elf64_Half>(address(DT_VERSYM));
  gnu_hash_ = pointer_to<uint32_t>(address(DT_GNU_HASH));
  old_hash_ = pointer_to<uint32_t>(address(DT_HASH));
  relocations_ = {pointer_to<Elf64_Rela>(address(DT_RELA)), value(DT_RELASZ) / sizeof(Elf64_Rela)};
  relocations_ = relocations_.subspan(std::min(value(DT_RELACOUNT), relocations_.size()));
  call_relocations_ = {pointer_to<Elf64_Rela>(address(DT_JMPREL)),
                       value(DT_PLTRELSZ) / sizeof(Elf64_Rela)};
}

bool LoadedObject::has_soname(std::string_view name) const {
  return soname_ != 0 && is_named(names_ + soname_, name);
}

bool LoadedObject::is_or_needs(const LoadedObject& library) const {
  for (const Elf64_Dyn* entry = dynamic_; entry != nullptr && entry->d_tag != DT_NULL; ++entry) {
    if (entry->d_tag == DT_NEEDED && library.has_soname(names_ + entry->d_un.d_val)) return true;
  }
  return dynamic_ == library.dynamic_;
}

// From glibc 2.35 the loader's look-up has an object only once that is relocated.
bool LoadedObject::ready() const {
  if (dynamic_ == nullptr || is_main_program()) return true;
  return object_lookups_take_a_lock() ? looks_relocated() : object_at(dynamic_) != nullptr;
}

// The loader fills the slots, and then makes the RELRO segment read-only. Until then a call's slot
// has an address without the object's base, and the slot of a symbol that must exist is zero.
bool LoadedObject::looks_relocated() const {
  const auto is_filled = [&](const Elf64_Rela& relocation) {
    Slot slot{};
    if (!to_slot(relocation, slot) || slot.kind == Slot::Kind::kData) return true;
    const uintptr_t value = __atomic_load_n(pointer_to<uintptr_t>(slot.address), __ATOMIC_RELAXED);
    if (value != 0) return base_ == 0 || !contains(base_ + value);
    return ELF64_ST_BIND(symbols_[ELF64_R_SYM(relocation.r_info)].st_info) == STB_WEAK;
  };
  Range relro;
  for (const Elf64_Phdr& segment : segments_) {
    if (segment.p_type != PT_GNU_RELRO) continue;
    relro = {round_down(base_ + segment.p_vaddr, page_size()),
             round_down(base_ + segment.p_vaddr + segment.p_memsz, page_size())};
  }
  // Its last page has the offset table, and so has been written.
  const auto is_sealed = [&] { return !sys::fault_in_for_writing(relro.end - page_size()); };
  if (!relro.empty() && is_sealed()) return true;
  if (!std::ranges::all_of(relocations_, is_filled) ||
      !std::ranges::all_of(call_relocations_, is_filled)) {
    return false;
  }
  // Either the loader is about to seal it, or a library such as UCX has made it writable again.
  if (!relro.empty()) sys::poll_until(2 * sys::kMillisecond, is_sealed);
  return true;
}

bool LoadedObject::is_main_program() const {
  return address_of(segments_.data()) == getauxval(AT_PHDR);
}

bool LoadedObject::contains(uintptr_t address, uint32_t segment_flags) const {
  return std::any_of(segments_.begin(), segments_.end(), [&](const Elf64_Phdr& segment) {
    return segment.p_type == PT_LOAD && (segment.p_flags & segment_flags) == segment_flags &&
           address - (base_ + segment.p_vaddr) < segment.p_memsz;
  });
}

// The numbers of the symbols that can have this name.
Range LoadedObject::candidates(std::string_view name) const {
  if (gnu_hash_ == nullptr) return {0, old_hash_ != nullptr ? old_hash_[1] : 0};
  uint32_t hash = 5381;
  for (const char letter : name) hash = hash * 33 + static_cast<unsigned char>(letter);
  const uint32_t bucket_count = gnu_hash_[0];
  const uint32_t first_hashed = gnu_hash_[1];
  const uint32_t* buckets = gnu_hash_ + 4 + size_t{2} * gnu_hash_[2];
  const uint32_t first = bucket_count != 0 ? buckets[hash % bucket_count] : 0;
  if (first == 0) return {};
  uint32_t last = first;
  while ((buckets[bucket_count + last - first_hashed] & 1) == 0) ++last;
  return {first, last + 1};
}

void* LoadedObject::definition(std::string_view name) const {
  constexpr Elf64_Half kOldVersion = 0x8000;
  const Range numbers = candidates(name);
  const Elf64_Sym* found = nullptr;
  for (size_t number = numbers.start; number < numbers.end; ++number) {
    const Elf64_Sym& symbol = symbols_[number];
    if (symbol.st_shndx == SHN_UNDEF || !is_named(names_ + symbol.st_name, name)) continue;
    if (found == nullptr || (versions_ != nullptr && (versions_[number] & kOldVersion) == 0)) {
      found = &symbol;
    }
  }
  if (found == nullptr) return nullptr;
  void* function = pointer_to(base_ + found->st_value);
  if (ELF64_ST_TYPE(found->st_info) != STT_GNU_IFUNC) return function;
  return reinterpret_cast<void* (*)(unsigned long)>(function)(getauxval(AT_HWCAP));
}

bool LoadedObject::to_slot(const Elf64_Rela& relocation, Slot& slot) const {
  const auto* type = std::find(kTypes.begin(), kTypes.end(), ELF64_R_TYPE(relocation.r_info));
  if (type == kTypes.end() || relocation.r_addend != 0) return false;
  slot = {.name = names_ + symbols_[ELF64_R_SYM(relocation.r_info)].st_name,
          .address = base_ + relocation.r_offset,
          .kind = static_cast<Slot::Kind>(type - kTypes.begin())};
  return slot.address % sizeof(void*) == 0;
}

}  // namespace pinwatch::hooks
