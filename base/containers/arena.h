// Memory that does not come from malloc, and that the child of a fork finds zeroed.
#pragma once

#include <array>
#include <new>
#include <utility>

#include "base/range.h"

namespace pinwatch {

// An address well below those that the kernel hands out next. Otherwise our pages would land in a
// hole that the program has just made, and may be about to fill with MAP_FIXED.
uintptr_t next_hint(size_t bytes);

// Zeroed pages, or null. A child keeps the contents of the last `inherited` bytes only.
void* map_private(size_t bytes, size_t inherited = 0);
// The same for memory that will all be used, and at random. From 2 MiB it asks for huge pages.
void* map_dense(size_t bytes);
void unmap_private(void* pages, size_t bytes);

bool wipe_on_fork(void* pages, size_t bytes);

// Before glibc 2.35 the loader aligns a library to no more than a page. So a global that needs
// pages to itself is aligned to the smallest page, and has this much room on each side for larger
// ones.
inline constexpr size_t kSmallestPageSize = size_t{1} << kUnitShift;
struct RoomForPages {
  std::array<std::byte, kLargestPageSize - kSmallestPageSize> room{};
};

// A global that a child finds in its initial state. That state must be all bytes zero, which also
// puts it in .bss: the kernel wipes anonymous pages only.
template <class T>
struct alignas(kSmallestPageSize) ForkWiped : private RoomForPages, T {
  bool arm_wipe() {
    const Range pages = Range::clamped(address_of(static_cast<T*>(this)), sizeof(T)).pages();
    return wipe_on_fork(pages.pointer(), pages.size());
  }

  RoomForPages room_after;
};

// Defines such a global, and has it wiped by every fork after the library has been loaded.
// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are a type and a name
#define PINWATCH_FORK_WIPED(Type, name)                                      \
  constinit ForkWiped<Type> name;                                            \
  [[gnu::constructor(101)]] static void wipe_##name() { (name).arm_wipe(); } \
  static_assert(true)
// NOLINTEND(bugprone-macro-parentheses)

// Not thread-safe: its owner's lock guards it. Memory stays mapped until unmap_all().
class Arena {
 public:
  // An inherited arena holds what the program has pointers to, and is never unmapped.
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

  // The caller needs no lock, as long as unmap_all() is not called.
  [[nodiscard]] bool contains(const void* pointer) const;
  void unmap_all();

 private:
  struct Chunk {
    Chunk* next;
    size_t bytes;
  };

  InChild in_child_ = InChild::kWiped;
  Chunk* chunks_ = nullptr;
  Range unused_;
};

// Recycles objects without destroying them, so that a reader with an outdated pointer still finds a
// T there. A Pool has no constructor: initialise it with {}, or put it in zeroed memory.
template <class T>
class Pool {
 public:
  T* take(Arena& arena) {
    Node* node = spares_ != nullptr ? std::exchange(spares_, spares_->next) : arena.create<Node>();
    return node != nullptr ? &node->object : nullptr;
  }

  void give_back(T* object) {
    auto* node = reinterpret_cast<Node*>(object);
    node->next = std::exchange(spares_, node);
  }

 private:
  struct Node {
    T object;
    Node* next;
  };

  Node* spares_;
};

}  // namespace pinwatch
