#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace loopback {

// Something that reads memory through a registration, and so from the pages that were pinned.
// Failures throw std::system_error.
class Device {
 public:
  Device() = default;
  virtual ~Device() = default;
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;

  [[nodiscard]] virtual std::string name() const = 0;

  // Registers without any cache, until unpin() or the device's end. Returns the local key.
  virtual uint32_t pin(void* address, size_t length) = 0;
  virtual void unpin(uint32_t key) = 0;

  // Returns the bytes that arrive.
  virtual std::string send(const void* address, size_t length, uint32_t key) = 0;
};

}  // namespace loopback
