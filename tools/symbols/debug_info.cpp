#include "tools/symbols/debug_info.h"

#include <cxxabi.h>
#include <dwarf.h>
#include <elfutils/libdwfl.h>

#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <utility>

#include "base/loader/loader.h"

// libdw is opened when first wanted, so that the command also runs on a machine without it.
#define PINWATCH_DW(name)                                              \
  [] {                                                                 \
    static constinit LazyFunction<void> function("libdw.so.1", #name); \
    return reinterpret_cast<decltype(&(name))>(function.get());        \
  }()

namespace pinwatch::tool {
namespace {

std::string demangle(const std::string& name) {
  if (!name.starts_with("_Z")) return name;
  const std::unique_ptr<char, decltype(&std::free)> readable(
      abi::__cxa_demangle(name.c_str(), nullptr, nullptr, nullptr), std::free);
  return readable != nullptr ? readable.get() : name;
}

std::string text(const char* maybe) { return bounded_name(maybe != nullptr ? maybe : ""); }

Dwarf_Word number_of(Dwarf_Die& entry, unsigned name) {
  Dwarf_Attribute attribute{};
  Dwarf_Word value = 0;
  PINWATCH_DW(dwarf_formudata)(PINWATCH_DW(dwarf_attr)(&entry, name, &attribute), &value);
  return value;
}

// The blocks and inlined calls around an address, innermost first.
std::vector<Dwarf_Die> scopes_at(Dwarf_Die* unit, Dwarf_Addr address) {
  using Owner = std::unique_ptr<Dwarf_Die, decltype(&std::free)>;
  Dwarf_Die* array = nullptr;
  // This one leaves an inlined function for the place where it is defined, not where it was called.
  if (PINWATCH_DW(dwarf_getscopes)(unit, address, &array) <= 0) return {};
  const Owner lexical(std::exchange(array, nullptr), std::free);
  const int count = PINWATCH_DW(dwarf_getscopes_die)(lexical.get(), &array);
  if (count <= 0) return {};
  const Owner scopes(array, std::free);
  return {array, array + count};
}

// Adds the file and line to `frame`, and puts the calls that were inlined there in front of it.
std::vector<Frame> with_source(Dwfl_Module* module, Dwarf_Addr call, Frame frame) {
  std::vector<Frame> frames;
  Dwarf_Addr bias = 0;
  // For code that has no debug information, this gives a unit nearby.
  Dwarf_Die* unit = PINWATCH_DW(dwfl_module_addrdie)(module, call, &bias);
  Dwarf_Files* files = nullptr;
  if (unit == nullptr || PINWATCH_DW(dwarf_haspc)(unit, call - bias) != 1 ||
      PINWATCH_DW(dwarf_getsrcfiles)(unit, &files, nullptr) != 0) {
    return {frame};
  }
  Dwarf_Line* line = PINWATCH_DW(dwarf_getsrc_die)(unit, call - bias);
  if (line != nullptr && PINWATCH_DW(dwarf_lineno)(line, &frame.line) == 0) {
    frame.file = text(PINWATCH_DW(dwarf_linesrc)(line, nullptr, nullptr));
  }
  for (Dwarf_Die& scope : scopes_at(unit, call - bias)) {
    const int tag = PINWATCH_DW(dwarf_tag)(&scope);
    if (tag == DW_TAG_subprogram) break;
    if (tag != DW_TAG_inlined_subroutine) continue;
    frames.push_back(frame);
    frames.back().function = text(PINWATCH_DW(dwarf_diename)(&scope));
    frame.file = text(
        PINWATCH_DW(dwarf_filesrc)(files, number_of(scope, DW_AT_call_file), nullptr, nullptr));
    frame.line = static_cast<int>(number_of(scope, DW_AT_call_line));
  }
  frames.push_back(frame);
  return frames;
}

}  // namespace

bool DebugInfo::can_be_read() {
  static const bool has_library = PINWATCH_DW(dwfl_module_addrinfo) != nullptr;
  return has_library;
}

DebugInfo::DebugInfo(const std::string& path) {
  std::error_code ignored;
  if (!can_be_read() || !std::filesystem::is_regular_file(path, ignored)) return;
  // Debug files are looked up by build id on this machine, and never fetched.
  static const Dwfl_Callbacks callbacks{
      .find_elf = PINWATCH_DW(dwfl_build_id_find_elf),
      .find_debuginfo = PINWATCH_DW(dwfl_build_id_find_debuginfo),
      .section_address = PINWATCH_DW(dwfl_offline_section_address),
      .debuginfo_path = nullptr};
  session_.reset(PINWATCH_DW(dwfl_begin)(&callbacks), PINWATCH_DW(dwfl_end));
  contents_ = PINWATCH_DW(dwfl_report_elf)(session_.get(), path.c_str(), path.c_str(), -1, 0, true);
  PINWATCH_DW(dwfl_report_end)(session_.get(), nullptr, nullptr);
}

std::vector<Frame> DebugInfo::describe(Frame frame) const {
  if (contents_ == nullptr) return {frame};
  const Dwarf_Addr call = frame.offset - 1;
  GElf_Off within = 0;
  GElf_Sym symbol{};
  const char* name = PINWATCH_DW(dwfl_module_addrinfo)(contents_, call, &within, &symbol, nullptr,
                                                       nullptr, nullptr);
  // In a stripped file the nearest symbol is often another function's.
  if (name != nullptr && within < symbol.st_size) {
    frame.function = bounded_name(demangle({name, std::strcspn(name, "@")}));
  }
  return with_source(contents_, call, frame);
}

}  // namespace pinwatch::tool
