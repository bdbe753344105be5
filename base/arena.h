// Memory that does not come from malloc, and that the child of a fork finds zeroed.
#pragma once

#include <array>
#include <cstddef>
#include <new>

#include "base/range.h"

namespace pinwatch {

// Zeroed pages, or null. A child keeps the contents of the last `inherited` bytes only.
void* map_private(size_t bytes, size_t inherited = 0);
void unmap_private(void* pages, size_t bytes);

bool wipe_on_fork(void* pages, size_t bytes);

// A global that a child finds in its initial state. That state must be all bytes zero, which also
// puts it in .bss: the kernel wipes anonymous pages only.
template <class T>
struct alignas(kLargestPageSize) ForkWiped : T {
  bool arm_wipe() { return wipe_on_fork(this, sizeof(*this)); }
};

// Not thread-safe: its owner's lock guards it. Memory stays mapped until release().
class Arena {
 public:
  enum class InChild : bool { kWiped, kInherited };

  constexpr Arena() = default;
  constexpr explicit Arena(InChild in_child) : in_child_(in_child) {}

  // Zeroed and aligned to a cache line, or null.
  void* allocate(size_t bytes);

  template <class T>
  T* create() {
    void* memory = allocate(sizeof(T));
    return memory != nullptr ? new (memory) T : nullptr;
  }

  // Like allocate(), for blocks that are given back.
  void* borrow(size_t bytes);
  void give_back(void* block, size_t bytes);

  [[nodiscard]] bool contains(const void* pointer) const;
  void release();

 private:
  struct Chunk {
    Chunk* next;
    size_t bytes;
  };
  struct Spare {
    Spare* next;
  };

  InChild in_child_ = InChild::kWiped;
  Chunk* chunks_ = nullptr;
  Range unused_;
  std::array<Spare*, 64> spares_{};  // by the logarithm of their size
};

// Recycles objects without destroying them, so that a reader with an outdated pointer still finds
// a T there. T has a member `T* next_spare`. It has no constructor: initialise it with {}, or put
// it in zeroed memory.
template <class T>
class Pool {
 public:
  T* take(Arena& arena) {
    if (spares_ == nullptr) return arena.create<T>();
    T* object = spares_;
    spares_ = object->next_spare;
    return object;
  }

  void give_back(T* object) {
    object->next_spare = spares_;
    spares_ = object;
  }

 private:
  T* spares_;
};

}  // namespace pinwatch
