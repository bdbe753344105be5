#pragma once

#include <map>

#include "examples/loopback/loopback.h"

namespace loopback {

// A registration cache that knows only addresses, and so goes stale when one gets other pages.
class PlainCache {
 public:
  explicit PlainCache(Device& device) : device_(device) {}

  uint32_t key_for(void* address, size_t length) {
    const std::pair buffer(address, length);
    if (!keys_.contains(buffer)) keys_.emplace(buffer, device_.pin(address, length));
    return keys_.at(buffer);
  }

 private:
  Device& device_;
  std::map<std::pair<void*, size_t>, uint32_t> keys_;
};

}  // namespace loopback
