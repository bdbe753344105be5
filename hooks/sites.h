// What the hooks know of machine code. sites_x86_64.cpp and sites_aarch64.cpp each define this.
//
// A site is the one instruction at a system call that becomes a jump to a stub. One instruction
// replaces one, so no thread can be in the middle of it. The stub only jumps on to
// pinwatch_enter_hook, which has unwind tables that lead back to the site.
#pragma once

#include <array>
#include <optional>

#include "base/range.h"
#include "hooks/code_writer.h"

namespace pinwatch::hooks {

struct Site {
  enum class Shape : uint8_t {
    kFixedNumber,  // the instruction before the system call loads its number
    kAnyNumber,    // the one in syscall()
    kCancellable,  // from glibc 2.41, fallocate calls a function that makes the system call
  };

  uintptr_t address;
  Shape shape;
  long number = -1;  // with kFixedNumber
};

// The first site of that shape. One that is diverted or overwritten already is none.
std::optional<Site> find_site(Range code, Site::Shape shape);

// A stub must lie no further from its site than this.
extern const size_t kReach;
using Stub = std::array<uint8_t, 32>;
Stub make_stub(const Site& site, uintptr_t place);

// Other threads may be running the site meanwhile.
bool write_jump(const Site& site, uintptr_t stub, CodeWriter& writer);

// Where the instruction at this address leads if it looks like what write_jump() writes, or 0.
uintptr_t target_of_site(uintptr_t address);

// Where the call at a site of the shape kCancellable leads. It remains such a site once diverted.
uintptr_t target_of_call(uintptr_t address);

// Where another patcher's jump at the entry of a function leads, or 0.
uintptr_t target_of_entry(uintptr_t entry);

}  // namespace pinwatch::hooks
