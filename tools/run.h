#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

namespace pinwatch::tool {

struct RunOptions {
  bool all_releases = false;
  std::optional<std::string> json_path;
  std::map<std::string, std::string> settings;  // by the name of their variable
  std::vector<std::string> command;
};

// `pinwatch run`. Returns the program's exit status.
int run(const RunOptions& options);

}  // namespace pinwatch::tool
