#pragma once

#include <atomic>

namespace pinwatch {

// Makes the read-modify-write before it a full barrier, which on x86-64 it is already. AArch64 lets
// a later load that is relaxed, or only acquires, pass the store of an exclusive pair.
inline void fence_after_exchange() {
#if !defined(__x86_64__)
  std::atomic_thread_fence(std::memory_order_seq_cst);
#endif
}

}  // namespace pinwatch
