#pragma once

#include <optional>

#include "base/range.h"
#include "tools/selftest/gpu/driver.h"

namespace pinwatch::selftest::cuda {

// A card that reads GPU memory through registrations, or something that stands in for one.
class Reader {
 public:
  Reader() = default;
  virtual ~Reader() = default;
  Reader(const Reader&) = delete;
  Reader& operator=(const Reader&) = delete;

  // Registers without any cache, and returns the key.
  virtual uint32_t pin(Range range) = 0;
  virtual void unpin(uint32_t key) = 0;

  // What a transfer with this key sends from the address, if that can be known. A reader that
  // cannot always know it never uses a key again.
  virtual std::optional<uint32_t> read(uint32_t key, Address address) = 0;
};

}  // namespace pinwatch::selftest::cuda
