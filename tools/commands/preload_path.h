#pragma once

#include <string>

#include "base/descriptor.h"

namespace pinwatch::tool {

// A name by which another process of this user can open one of our descriptors.
std::string path_of(const Descriptor& descriptor);

// The preload that belongs to this tool, under a name that LD_PRELOAD can hold while this lives.
class PreloadPath {
 public:
  PreloadPath();

  // The value for LD_PRELOAD, with whatever that has already.
  [[nodiscard]] std::string with_the_others() const;

 private:
  Descriptor folder_;
  std::string path_;
};

// `ours`, and after a colon what the variable holds.
std::string in_front_of(const char* variable, const std::string& ours);

}  // namespace pinwatch::tool
