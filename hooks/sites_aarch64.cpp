#include <bit>

#include "hooks/sites.h"
#include "hooks/system_call.h"

// It comes here with the registers of a system call. x17 points at the stub's branch back to the
// site, and the address of the site lies 12 bytes further. It changes only x0, and the two
// registers that any call may change on its way: x16 and x17. It makes a call that has no hook
// itself, with the site's own stack pointer, which clone and rt_sigreturn need.
asm(R"(
  .text
  .p2align 4
  .globl pinwatch_enter_hook
  .hidden pinwatch_enter_hook
  .type pinwatch_enter_hook, %function
pinwatch_enter_hook:
  .cfi_startproc
  .cfi_return_column x16
  .cfi_escape 0x10, 16, 2, 0x81, 12   // the caller's address is stored at x17 + 12
  hint 34                             // bti c
  lsr x16, x8, 9
  cbnz x16, 1f
  adrp x16, pinwatch_has_hook
  add x16, x16, :lo12:pinwatch_has_hook
  ldrb w16, [x16, x8]
  cbnz w16, 2f
1:
  svc 0
  br x17
2:
  sub sp, sp, 704
  .cfi_adjust_cfa_offset 704
  ldur x16, [x17, 12]
  stp x29, x30, [sp]
  stp x8, x0, [sp, 16]                // the fields of SystemCall
  stp x1, x2, [sp, 32]
  stp x3, x4, [sp, 48]
  stp x5, x16, [sp, 64]
  .cfi_rel_offset x29, 0
  .cfi_rel_offset x30, 8
  .cfi_rel_offset x16, 72
  mrs x16, nzcv
  stp xzr, x16, [sp, 80]
  stp x6, x7, [sp, 96]
  stp x9, x10, [sp, 112]
  stp x11, x12, [sp, 128]
  stp x13, x14, [sp, 144]
  stp x15, x17, [sp, 160]
  str x18, [sp, 176]
  add x16, sp, 192
  .irp four, v0.2d-v3.2d, v4.2d-v7.2d, v8.2d-v11.2d, v12.2d-v15.2d, v16.2d-v19.2d, v20.2d-v23.2d, v24.2d-v27.2d, v28.2d-v31.2d
  st1 {\four}, [x16], 64
  .endr
  mov x29, sp
  add x0, sp, 16
  bl pinwatch_run_hook
  add x16, sp, 192
  .irp four, v0.2d-v3.2d, v4.2d-v7.2d, v8.2d-v11.2d, v12.2d-v15.2d, v16.2d-v19.2d, v20.2d-v23.2d, v24.2d-v27.2d, v28.2d-v31.2d
  ld1 {\four}, [x16], 64
  .endr
  ldr x8, [sp, 16]
  ldp x1, x2, [sp, 32]
  ldp x3, x4, [sp, 48]
  ldr x5, [sp, 64]
  ldr x16, [sp, 88]
  msr nzcv, x16
  ldp x6, x7, [sp, 96]
  ldp x9, x10, [sp, 112]
  ldp x11, x12, [sp, 128]
  ldp x13, x14, [sp, 144]
  ldp x15, x17, [sp, 160]
  ldr x18, [sp, 176]
  ldp x29, x30, [sp]
  .cfi_restore x29
  .cfi_restore x30
  .cfi_escape 0x10, 16, 2, 0x81, 12
  add sp, sp, 704
  .cfi_adjust_cfa_offset -704
  br x17
  .cfi_endproc
  .size pinwatch_enter_hook, . - pinwatch_enter_hook
)");

namespace pinwatch::hooks {
namespace {

using Instruction = uint32_t;
constexpr size_t kStep = sizeof(Instruction);

constexpr Instruction kSvc = 0xd4000001;
constexpr Instruction kBranch = 0x14000000, kWithLink = 0x80000000, kOffsetBits = 0x03ffffff;
constexpr Instruction kAdrX17Plus12 = 0x10000071, kBranchToX16 = 0xd61f0200, kRegisterBits = 0x3e0;
constexpr Instruction kLoadX16Plus12 = 0x58000070, kLoadX4Plus24 = 0x580000c4, kNop = 0xd503201f;

Instruction at(uintptr_t address) { return *pointer_to<Instruction>(address); }

// The constant that a mov puts in this register, or -1.
long moved_to(unsigned number, Instruction instruction) {
  const bool is_such = (instruction & 0x7fe0001f) == (0x52800000 | number);
  return is_such ? long{(instruction >> 5) & 0xffff} : -1;
}

bool is_branch(Instruction instruction) {
  return (instruction & ~kOffsetBits & ~kWithLink) == kBranch;
}

Instruction branch(uintptr_t from, uintptr_t to) {
  return kBranch | (static_cast<Instruction>((to - from) / kStep) & kOffsetBits);
}

uintptr_t target_of(uintptr_t address) {
  return address + static_cast<uintptr_t>(intptr_t{static_cast<int32_t>(at(address) << 6) >> 4});
}

struct StubFields {
  std::array<Instruction, 4> code;
  uintptr_t entry;
  uintptr_t argument;
};

}  // namespace

const size_t kReach = size_t{120} << 20;

std::optional<Site> find_site(Range code, Site::Shape shape) {
  long number = -1;
  for (uintptr_t address = code.start; address < code.end; address += kStep) {
    if (shape == Site::Shape::kCancellable) {
      number = std::max(number, moved_to(6, at(address)));
      if (number == SYS_fallocate && is_branch(at(address))) return Site{address, shape};
    } else if (at(address) == kSvc && address != code.start) {
      number = moved_to(8, at(address - kStep));
      if (number < 0 && address - kStep != code.start) {
        number = moved_to(8, at(address - 2 * kStep));
      }
      if (number >= 0 || shape == Site::Shape::kAnyNumber) return Site{address, shape, number};
    }
  }
  return std::nullopt;
}

Stub make_stub(const Site& site, uintptr_t place) {
  if (site.shape == Site::Shape::kCancellable) {
    return std::bit_cast<Stub>(StubFields{{kLoadX4Plus24, kLoadX16Plus12, kBranchToX16, kNop},
                                          reinterpret_cast<uintptr_t>(pinwatch_enter_fallocate),
                                          target_of(site.address)});
  }
  const uintptr_t next = site.address + kStep;
  return std::bit_cast<Stub>(
      StubFields{{kAdrX17Plus12, kLoadX16Plus12, kBranchToX16, branch(place + 3 * kStep, next)},
                 reinterpret_cast<uintptr_t>(pinwatch_enter_hook),
                 next});
}

// The architecture lets svc, b and bl replace each other while other threads run them.
bool write_jump(const Site& site, uintptr_t stub, CodeWriter& writer) {
  const Instruction link =
      site.shape == Site::Shape::kCancellable ? at(site.address) & kWithLink : 0;
  const auto bytes = std::bit_cast<std::array<uint8_t, kStep>>(branch(site.address, stub) | link);
  return writer.write(site.address, bytes);
}

// After another patcher's branch through a register may come its target, which is no instruction.
uintptr_t target_of_site(uintptr_t address) {
  if (address % kStep != 0 || !is_branch(at(address))) return 0;
  return ((at(address - kStep) ^ kBranchToX16) & ~kRegisterBits) != 0 ? target_of(address) : 0;
}

uintptr_t target_of_call(uintptr_t address) { return target_of(address); }

// The patchers that are known here make no system call by an instruction of their own. Any other
// fails the test calls.
uintptr_t target_of_entry(uintptr_t /*entry*/) { return 0; }

}  // namespace pinwatch::hooks
