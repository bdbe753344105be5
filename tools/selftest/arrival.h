#pragma once

#include <atomic>
#include <cstring>

#include "examples/loopback/loopback.h"
#include "tools/selftest/memory.h"

namespace pinwatch::selftest {

// Writes a number that was never used before into every page, and returns whether `device` reads
// the same through `key`.
inline bool arrives(loopback::Device& device, char* buffer, size_t bytes, uint32_t key) {
  static std::atomic<uint64_t> stamps{0};
  const uint64_t stamp = ++stamps;
  for (size_t offset = 0; offset + sizeof(stamp) <= bytes; offset += kPage) {
    std::memcpy(buffer + offset, &stamp, sizeof(stamp));
  }
  std::memcpy(buffer + bytes - sizeof(stamp), &stamp, sizeof(stamp));
  return device.send(buffer, bytes, key) == std::string_view(buffer, bytes);
}

}  // namespace pinwatch::selftest
