// The backend of every contestant. It pins nothing, and takes no time unless a workload sets a
// cost.
#pragma once

#include <algorithm>
#include <atomic>

#include "tests/support/memory.h"

namespace pinwatch::bench {

class Device {
 public:
  struct Cost {
    sys::Nanos for_each_call = 0;
    sys::Nanos for_each_page = 0;
  };

  // A contestant may deregister on a thread of its own.
  static inline std::atomic<uint64_t> registrations{0};
  static inline std::atomic<size_t> pinned_bytes{0};
  static inline std::atomic<size_t> peak_pinned_bytes{0};
  static Cost to_register, to_deregister;

  static void add(const void* address, size_t bytes) {
    const size_t pinned = charge(to_register, address, bytes);
    ++registrations;
    peak_pinned_bytes = std::max(peak_pinned_bytes.load(), pinned_bytes += pinned);
  }

  static void remove(const void* address, size_t bytes) {
    pinned_bytes -= charge(to_deregister, address, bytes);
  }

 private:
  static size_t charge(Cost cost, const void* address, size_t bytes) {
    const size_t pinned = Range::clamped(address_of(address), bytes).pages().size();
    if (cost.for_each_call != 0) {
      test::spin_for(cost.for_each_call +
                     cost.for_each_page * static_cast<sys::Nanos>(pinned / test::kPage));
    }
    return pinned;
  }
};

inline Device::Cost Device::to_register, Device::to_deregister;

}  // namespace pinwatch::bench
