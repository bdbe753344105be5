// Reads the dynamic tables of the objects that the loader has mapped. It does not allocate.
#pragma once

#include <link.h>

#include <span>
#include <string_view>

#include "base/range.h"

namespace pinwatch::hooks {

class LoadedObject {
 public:
  // A word that the loader fills with a symbol's address.
  struct Slot {
    enum class Kind : uint8_t {
      kCall,     // until the first call it may point at the loader's stub
      kAddress,  // in the global offset table
      kData,     // a variable, which the program may change
    };
    std::string_view name;
    uintptr_t address;
    Kind kind;
  };

  // These and definition() call nothing in libc, so they work before a sanitizer has set itself up.
  explicit LoadedObject(const dl_phdr_info& info);
  // It does not know the segments, and so serves only for definition().
  explicit LoadedObject(const link_map& object);

  [[nodiscard]] bool has_soname(std::string_view name) const;
  // Whether it is that library, or names it as a dependency of its own.
  [[nodiscard]] bool is_or_needs(const LoadedObject& library) const;
  // False while another thread's dlopen has not relocated it yet. The caller has a LoaderVisit.
  [[nodiscard]] bool ready() const;
  [[nodiscard]] bool is_main_program() const;
  [[nodiscard]] bool contains(uintptr_t address, uint32_t segment_flags = 0) const;

  // The function of this name that the object defines, or null. Unlike dlsym it never gives the
  // stub that stands for another object's function in a program that is not position-independent.
  // Of several versions it gives the default one.
  [[nodiscard]] void* definition(std::string_view name) const;

  // Whether a slot that holds `current` still leads to the loader's stub.
  [[nodiscard]] bool is_unbound(const Slot& slot, const void* current) const {
    return slot.kind == Slot::Kind::kCall && contains(address_of(current)) &&
           current != definition(slot.name);
  }

  template <class Visit>
  void for_each_slot(Visit visit) const {
    for (const std::span<const Elf64_Rela> table : {relocations_, call_relocations_}) {
      for (const Elf64_Rela& relocation : table) {
        if (Slot slot{}; to_slot(relocation, slot)) visit(slot);
      }
    }
  }

 private:
  LoadedObject(uintptr_t base, const Elf64_Dyn* dynamic, std::span<const Elf64_Phdr> segments);
  [[nodiscard]] bool looks_relocated() const;
  bool to_slot(const Elf64_Rela& relocation, Slot& slot) const;
  [[nodiscard]] Range candidates(std::string_view name) const;

  uintptr_t base_;
  std::span<const Elf64_Phdr> segments_;
  const Elf64_Dyn* dynamic_;
  const Elf64_Sym* symbols_ = nullptr;
  const char* names_ = nullptr;
  size_t soname_ = 0;  // an offset in `names_`
  const Elf64_Half* versions_ = nullptr;
  const uint32_t* gnu_hash_ = nullptr;
  const uint32_t* old_hash_ = nullptr;
  std::span<const Elf64_Rela> relocations_;
  std::span<const Elf64_Rela> call_relocations_;
};

}  // namespace pinwatch::hooks
