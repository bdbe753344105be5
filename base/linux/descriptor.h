#pragma once

#include <fcntl.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <string_view>
#include <utility>

#include "base/linux/sys.h"

namespace pinwatch {

// Owns a descriptor, or holds the negative errno value of the call that failed to make one.
class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(other.release()) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor() {
    if (valid()) sys::call(SYS_close, number_);
  }

  static Descriptor open(const char* path, int flags) {
    return Descriptor(sys::status(SYS_openat, AT_FDCWD, path, flags | O_CLOEXEC));
  }

  [[nodiscard]] bool valid() const { return number_ >= 0; }
  [[nodiscard]] int get() const { return number_; }
  int release() { return std::exchange(number_, -1); }

 private:
  int number_;
};

// An eventfd that is readable while its owner's queue is not empty.
class QueueDescriptor : public Descriptor {
 public:
  using Descriptor::Descriptor;
  static int create() { return sys::status(SYS_eventfd2, 0, EFD_CLOEXEC | EFD_NONBLOCK); }
  // For one that is made at its first use. Returns its number or an error.
  int open(bool is_empty) {
    if (!valid()) *this = QueueDescriptor(create());
    show(is_empty);
    return get();
  }
  void show(bool is_empty) {
    if (!valid() || std::exchange(is_empty_, is_empty) == is_empty) return;
    uint64_t count = 1;
    sys::call(is_empty ? SYS_read : SYS_write, get(), &count, sizeof(count));
  }

 private:
  bool is_empty_ = true;
};

// The lowest number for descriptors that we keep. Programs count on getting the low ones, and reuse
// them first after closing all.
int out_of_the_way();

// Writes all of the text. A closed pipe or a file at its limit gives an error, and no signal that
// would end the program.
int write_without_signals(int descriptor, std::string_view text);

// A short path of /proc, such as that of a descriptor. It does not allocate.
inline std::array<char, 48> path_with(std::string_view folder, int number,
                                      std::string_view rest = {}) {
  std::array<char, 48> path{};
  char* const digits = std::ranges::copy(folder, path.data()).out;
  std::ranges::copy(rest, std::to_chars(digits, digits + 12, number).ptr);
  return path;
}

// The inode behind a descriptor, or 0.
uint64_t inode_of(int descriptor);

// A descriptor that lives as long as the process, in a table where the program may close it and
// give its number to something else. All bytes zero is none.
class KeptDescriptor {
 public:
  // Forgets the previous one without closing it.
  void keep(Descriptor descriptor);
  // The same for one that the program has too, and that must keep its number. -1 stands for none.
  void follow(int number);

  // -1 if there is none. The load pairs with the store in follow().
  [[nodiscard]] int get() const { return number_plus_one_.load(std::memory_order_acquire) - 1; }
  [[nodiscard]] bool still_ours() const;
  // The same for a caller that may be the reader thread, which has a table of its own.
  [[nodiscard]] bool is_open_in_program() const;
  void close_if_ours();

 private:
  std::atomic<int> number_plus_one_{0};  // follow() pairs with get()
  std::atomic<uint64_t> inode_{0};       // relaxed
};

}  // namespace pinwatch
