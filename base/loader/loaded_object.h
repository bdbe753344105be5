// Reads the dynamic tables of the objects that the loader has mapped. It does not allocate.
#pragma once

#include <link.h>

#include <span>
#include <string_view>

#include "base/function_ref.h"
#include "base/linux/mappings.h"
#include "base/range.h"

namespace pinwatch {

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
  LoadedObject(uintptr_t base, std::span<const Elf64_Phdr> segments);
  explicit LoadedObject(const dl_phdr_info& info)
      : LoadedObject(info.dlpi_addr, {info.dlpi_phdr, info.dlpi_phnum}) {}
  // Such an object does not know its segments, and so serves only for definition().
  explicit LoadedObject(const link_map& object);

  [[nodiscard]] bool has_soname(std::string_view name) const;
  // Whether it is that library, or names it as a dependency of its own.
  [[nodiscard]] bool is_or_needs(const LoadedObject& library) const;
  // False while another thread's dlopen has not relocated it yet. The caller has a LoaderVisit.
  [[nodiscard]] bool ready() const;
  [[nodiscard]] bool contains(uintptr_t address, uint32_t segment_flags = 0) const;

  // The function of this name that the object defines, or null. Unlike dlsym it never gives the
  // stub that stands for another object's function in a program that is not position-independent.
  // Of several versions it gives the default one.
  [[nodiscard]] void* definition(std::string_view name) const;
  // The instructions of that function, or an empty range.
  [[nodiscard]] Range code_of(std::string_view name) const;
  // Visits the code of each function that has a record for unwinding. That leaves out constants,
  // and the functions of Go, whose stacks are too small for a hook. False if there is no table.
  bool for_each_unwindable(FunctionRef<void(Range)> visit) const;

  // Visits the name and the table entry of each function that the object exports.
  template <class Visit>
  void for_each_function(Visit visit) const {
    for (const Elf64_Sym& symbol : std::span(symbols_, count_symbols())) {
      if (symbol.st_shndx != SHN_UNDEF && ELF64_ST_TYPE(symbol.st_info) == STT_FUNC) {
        visit(names_ + symbol.st_name, symbol);
      }
    }
  }
  [[nodiscard]] uintptr_t base() const { return base_; }
  [[nodiscard]] const void* dynamic_section() const { return dynamic_; }

  // Leaves a slot that no longer holds `expected`. `mapping` remembers the last one that was asked
  // for. The loader makes most slots read-only once it has filled them.
  bool rebind(const Slot& slot, void* expected, void* target, Mapping& mapping) const;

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
  [[nodiscard]] const Elf64_Sym* find(std::string_view name) const;
  [[nodiscard]] size_t count_symbols() const;
  [[nodiscard]] uint32_t end_of_chain(uint32_t first) const;
  [[nodiscard]] std::span<const uint32_t> buckets() const {
    return {gnu_hash_ + 4 + size_t{2} * gnu_hash_[2], gnu_hash_[0]};
  }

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

}  // namespace pinwatch
