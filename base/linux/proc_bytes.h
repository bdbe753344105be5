#pragma once

#include <array>
#include <charconv>
#include <string_view>

#include "base/linux/descriptor.h"

namespace pinwatch {

// Reads a line such as "VmPin:   12 kB" from a file of /proc. Zero if there is none. It does not
// allocate.
[[gnu::noinline]] inline size_t proc_bytes(const Descriptor& file, std::string_view field) {
  std::array<char, 3072> buffer{};
  sys::call(SYS_pread64, file.get(), buffer.data(), buffer.size() - 1, 0);
  std::string_view text = buffer.data();
  text.remove_prefix(std::min(text.find(field), text.size()));
  text.remove_prefix(std::min(text.find_first_of("0123456789"), text.size()));
  size_t kibibytes = 0;
  std::from_chars(text.begin(), text.end(), kibibytes);
  return kibibytes << 10;
}

}  // namespace pinwatch
