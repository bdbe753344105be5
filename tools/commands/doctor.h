// What the files of `pinwatch doctor` share.
#pragma once

#include <string>
#include <vector>

#include "runtime/settings.h"

namespace pinwatch::tool {

struct Check {
  std::string name;
  bool ok;
  std::string found;
  std::string advice;  // for when it is not
};

// One for each variable that turns caching or protection off. `found` has its value.
std::vector<Check> check_environment();
Check check_gpu(const Settings& settings);

}  // namespace pinwatch::tool
