#pragma once

#include <array>
#include <charconv>
#include <cstdlib>
#include <string_view>

namespace pinwatch {

// As the launcher gives it, or empty.
inline std::string_view rank_of_this_process() {
  for (const char* name : {"OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "SLURM_PROCID"}) {
    const char* value = std::getenv(name);
    const std::string_view rank = value != nullptr ? value : "";
    if (!rank.empty() && rank.find_first_not_of("0123456789") == std::string_view::npos) {
      return rank;
    }
  }
  return {};
}

// Gives `append` the pieces of an output's name: %p is the process, %r its rank or else 0, %% is %.
template <class Append>
void expand_file_name(std::string_view pattern, int process, Append append) {
  while (!pattern.empty()) {
    std::array<char, 16> digits{};
    std::string_view piece(pattern.data(), 1);
    const bool escape =
        pattern.starts_with("%p") || pattern.starts_with("%r") || pattern.starts_with("%%");
    if (pattern.starts_with("%p")) {
      piece = {digits.data(), std::to_chars(digits.begin(), digits.end(), process).ptr};
    } else if (pattern.starts_with("%r")) {
      piece = rank_of_this_process().empty() ? "0" : rank_of_this_process();
    }
    append(piece);
    pattern.remove_prefix(escape ? 2 : 1);
  }
}

}  // namespace pinwatch
