// What `pinwatch doctor` tries.
#pragma once

#include <string>
#include <vector>

namespace pinwatch::tool {

struct Check {
  std::string name;
  bool ok;
  std::string found;
  std::string advice;  // for when it is not
};

struct Device {
  std::string name;
  bool opens = false;
  bool odp = false;
  bool implicit_odp = false;
  bool window_1 = false;
  bool window_2 = false;
};

struct Examination {
  int features = 0;  // of a process under the preload
  std::vector<Check> checks;
  std::vector<Device> devices;
};

Examination examine();

// The process under the preload that examine() starts. Returns its status.
int show_features();

}  // namespace pinwatch::tool
