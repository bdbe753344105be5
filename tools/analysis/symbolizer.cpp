#include "tools/analysis/symbolizer.h"

#include <cxxabi.h>
#include <dwarf.h>
#include <elfutils/libdwfl.h>

#include <cstdlib>
#include <cstring>
#include <filesystem>

namespace pinwatch::tool {
namespace {

// Debug files are looked up by build id on this machine, and never fetched.
const Dwfl_Callbacks kCallbacks{.find_elf = dwfl_build_id_find_elf,
                                .find_debuginfo = dwfl_build_id_find_debuginfo,
                                .section_address = dwfl_offline_section_address,
                                .debuginfo_path = nullptr};

std::string demangle(const std::string& name) {
  if (!name.starts_with("_Z")) return name;
  const std::unique_ptr<char, decltype(&std::free)> readable(
      abi::__cxa_demangle(name.c_str(), nullptr, nullptr, nullptr), std::free);
  return readable != nullptr ? readable.get() : name;
}

std::string text(const char* maybe) { return maybe != nullptr ? maybe : ""; }

Dwarf_Word number_of(Dwarf_Die& entry, unsigned name) {
  Dwarf_Attribute attribute{};
  Dwarf_Word value = 0;
  dwarf_formudata(dwarf_attr(&entry, name, &attribute), &value);
  return value;
}

// The blocks and inlined calls around an address, innermost first.
std::vector<Dwarf_Die> scopes_at(Dwarf_Die* unit, Dwarf_Addr address) {
  const auto take = [](Dwarf_Die* const& array, int count) {
    const std::unique_ptr<Dwarf_Die, decltype(&std::free)> owner(array, std::free);
    return std::vector(array, array + std::max(count, 0));
  };
  Dwarf_Die* array = nullptr;
  // This one leaves an inlined function for the place where it is defined, not where it was called.
  std::vector<Dwarf_Die> lexical = take(array, dwarf_getscopes(unit, address, &array));
  array = nullptr;
  return lexical.empty() ? lexical : take(array, dwarf_getscopes_die(lexical.data(), &array));
}

// Adds the file and line to `frame`, and puts the calls that were inlined there in front of it.
std::vector<Frame> with_source(Dwfl_Module* module, Dwarf_Addr call, Frame frame) {
  std::vector<Frame> frames;
  Dwarf_Addr bias = 0;
  // For code that has no debug information, this gives a unit nearby.
  Dwarf_Die* unit = dwfl_module_addrdie(module, call, &bias);
  Dwarf_Files* files = nullptr;
  if (unit == nullptr || dwarf_haspc(unit, call - bias) != 1 ||
      dwarf_getsrcfiles(unit, &files, nullptr) != 0) {
    return {frame};
  }
  Dwarf_Line* line = dwarf_getsrc_die(unit, call - bias);
  if (line != nullptr && dwarf_lineno(line, &frame.line) == 0) {
    frame.file = text(dwarf_linesrc(line, nullptr, nullptr));
  }
  for (Dwarf_Die& scope : scopes_at(unit, call - bias)) {
    const int tag = dwarf_tag(&scope);
    if (tag == DW_TAG_subprogram) break;
    if (tag != DW_TAG_inlined_subroutine) continue;
    frames.push_back(frame);
    frames.back().function = text(dwarf_diename(&scope));
    frame.file = text(dwarf_filesrc(files, number_of(scope, DW_AT_call_file), nullptr, nullptr));
    frame.line = static_cast<int>(number_of(scope, DW_AT_call_line));
  }
  frames.push_back(frame);
  return frames;
}

}  // namespace

Symbolizer::Module Symbolizer::open(const std::string& path) {
  Module module;
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(path, ignored)) return module;
  module.session.reset(dwfl_begin(&kCallbacks), dwfl_end);
  module.contents = dwfl_report_elf(module.session.get(), path.c_str(), path.c_str(), -1, 0, true);
  dwfl_report_end(module.session.get(), nullptr, nullptr);
  return module;
}

const std::vector<Frame>& Symbolizer::describe(const std::string& path, uint64_t return_offset) {
  // A trace file can name any number of modules and frames, so the cache of names is bounded.
  if (remembered_ > 50000 || modules_.size() > 500) {
    modules_.clear();
    remembered_ = 0;
  }
  auto known = modules_.find(path);
  if (known == modules_.end()) known = modules_.emplace(path, open(path)).first;
  Module& module = known->second;
  const auto [entry, is_new] = module.frames.try_emplace(return_offset);
  if (!is_new) return entry->second;
  remembered_ += 1 + path.size() / 256;
  Frame frame;
  frame.module = path;
  frame.offset = return_offset;
  if (module.contents == nullptr) return entry->second = {frame};

  const Dwarf_Addr call = return_offset - 1;
  GElf_Off within = 0;
  GElf_Sym symbol{};
  const char* name =
      dwfl_module_addrinfo(module.contents, call, &within, &symbol, nullptr, nullptr, nullptr);
  // In a stripped file the nearest symbol is often another function's.
  if (name != nullptr && within < symbol.st_size) {
    frame.function = demangle({name, std::strcspn(name, "@")});
  }
  return entry->second = with_source(module.contents, call, frame);
}

}  // namespace pinwatch::tool
