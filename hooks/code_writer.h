#pragma once

#include <array>
#include <span>

#include "base/linux/mappings.h"
#include "base/lock.h"

namespace pinwatch::hooks {

// Writes to read-only pages of loaded objects, and adds no mapping. It does not allocate.
//
// A write to /proc/self/mem changes no protection, and so also works under PR_SET_MDWE. But on
// x86-64 the kernel may copy byte by byte, which a running thread must not see. So there it serves
// only a process with one thread. Otherwise the whole mapping is writable while this object lives.
class CodeWriter : Immovable {
 public:
  ~CodeWriter();

  // Whether another thread sees all of such a write or none of it.
  static bool is_atomic(Range bytes);
  bool write(uintptr_t address, std::span<const uint8_t> bytes);

  // Makes every thread fetch its instructions again, if the kernel can.
  static void synchronise_cores();

 private:
  bool make_writable(Range bytes);

  NoFork no_fork_;  // no child may inherit writable code, or a site that is half written
  Descriptor memory_;
  std::array<Mapping, 4> opened_{};
  size_t next_ = 0;
  bool has_written_ = false;
};

}  // namespace pinwatch::hooks
