#include "base/loader/loaded_object.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>

#include "base/linux/sys.h"
#include "base/loader/loader.h"
#include "base/loader/search_order.h"

namespace pinwatch {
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

const Elf64_Dyn* find_dynamic_section(uintptr_t base, std::span<const Elf64_Phdr> segments) {
  for (const Elf64_Phdr& segment : segments) {
    if (segment.p_type == PT_DYNAMIC) return pointer_to<Elf64_Dyn>(base + segment.p_vaddr);
  }
  return nullptr;
}

}  // namespace

LoadedObject::LoadedObject(uintptr_t base, std::span<const Elf64_Phdr> segments)
    : LoadedObject(base, find_dynamic_section(base, segments), segments) {}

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
  if (dynamic_ == nullptr || dynamic_ == search_order::program().l_ld) return true;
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
  const uint32_t first = !buckets().empty() ? buckets()[hash % buckets().size()] : 0;
  return first != 0 ? Range{first, end_of_chain(first)} : Range{};
}

// The hashes of the symbols follow the buckets, and the last of each chain is odd.
uint32_t LoadedObject::end_of_chain(uint32_t first) const {
  const uint32_t* const hashes = buckets().data() + buckets().size();
  while ((hashes[first - gnu_hash_[1]] & 1) == 0) ++first;
  return first + 1;
}

size_t LoadedObject::count_symbols() const {
  if (gnu_hash_ == nullptr) return candidates({}).end;
  const uint32_t last_chain = !buckets().empty() ? std::ranges::max(buckets()) : 0;
  return last_chain != 0 ? end_of_chain(last_chain) : 0;
}

const Elf64_Sym* LoadedObject::find(std::string_view name) const {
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
  return found;
}

void* LoadedObject::definition(std::string_view name) const {
  const Elf64_Sym* const found = find(name);
  if (found == nullptr) return nullptr;
  void* function = pointer_to(base_ + found->st_value);
  if (ELF64_ST_TYPE(found->st_info) != STT_GNU_IFUNC) return function;
  return reinterpret_cast<void* (*)(unsigned long)>(function)(getauxval(AT_HWCAP));
}

Range LoadedObject::code_of(std::string_view name) const {
  const Elf64_Sym* const found = find(name);
  return found != nullptr ? Range::clamped(base_ + found->st_value, found->st_size) : Range{};
}

// Each entry has the offsets of a function and of its record, whose fourth word is the length.
bool LoadedObject::for_each_unwindable(FunctionRef<void(Range)> visit) const {
  constexpr int32_t kUsualEncodings = 0x3b031b01;
  const auto segment = std::ranges::find(segments_, PT_GNU_EH_FRAME, &Elf64_Phdr::p_type);
  if (segment == segments_.end()) return false;
  const uintptr_t table = base_ + segment->p_vaddr;
  const auto* const words = pointer_to<int32_t>(table);
  const auto at = [&](ptrdiff_t index) { return table + static_cast<uintptr_t>(words[index]); };
  for (ptrdiff_t entry = 0; words[0] == kUsualEncodings && entry < words[2]; ++entry) {
    const Range code =
        Range::clamped(at(3 + 2 * entry), pointer_to<uint32_t>(at(4 + 2 * entry))[3]);
    if (contains(code.start, PF_X) && contains(code.end - 1, PF_X)) visit(code);
  }
  return words[0] == kUsualEncodings;
}

bool LoadedObject::rebind(const Slot& slot, void* expected, void* target, Mapping& mapping) const {
  if (!contains(slot.address, PF_W) || (!mapping.range.contains(Range::clamped(slot.address, 1)) &&
                                        MappingReader().find(slot.address, mapping) != 0)) {
    return false;
  }
  const auto protect = [&](int protection) {
    return mapping.writable || sys::call(SYS_mprotect, round_down(slot.address, page_size()),
                                         page_size(), protection) == 0;
  };
  if (!protect(PROT_READ | PROT_WRITE)) return false;
  std::atomic_ref(*pointer_to<void*>(slot.address)).compare_exchange_strong(expected, target);
  protect(PROT_READ);
  return true;
}

bool LoadedObject::to_slot(const Elf64_Rela& relocation, Slot& slot) const {
  const auto* type = std::find(kTypes.begin(), kTypes.end(), ELF64_R_TYPE(relocation.r_info));
  if (type == kTypes.end() || relocation.r_addend != 0) return false;
  slot = {.name = names_ + symbols_[ELF64_R_SYM(relocation.r_info)].st_name,
          .address = base_ + relocation.r_offset,
          .kind = static_cast<Slot::Kind>(type - kTypes.begin())};
  return slot.address % sizeof(void*) == 0;
}

}  // namespace pinwatch
