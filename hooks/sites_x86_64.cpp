#include <bit>
#include <cstring>

#include "hooks/sites.h"
#include "hooks/system_call.h"

// It comes here with the registers of a system call, and with the address after the syscall
// instruction in rcx. It changes only what that instruction does: rax, rcx and r11. It leaves by a
// jump, so a shadow stack has nothing to compare. A call that has no hook goes back to glibc's own
// syscall instruction, so a thread that waits for a futex has no frame of ours.
asm(R"(
  .text
  .p2align 4
  .globl pinwatch_enter_hook
  .hidden pinwatch_enter_hook
  .type pinwatch_enter_hook, @function
pinwatch_enter_hook:
  .cfi_startproc
  .cfi_def_cfa %rsp, 0
  .cfi_register %rip, %rcx
  endbr64
  cmp $512, %rax
  jae 1f
  lea pinwatch_has_hook(%rip), %r11
  cmpb $0, (%r11, %rax)
  jne 2f
1:
  sub $2, %rcx
  notrack jmp *%rcx
2:
  lea -128(%rsp), %rsp          # the site's function may use its red zone
  .cfi_adjust_cfa_offset 128
  push %rcx
  .cfi_adjust_cfa_offset 8
  .cfi_rel_offset %rip, 0
  push %rbp
  .cfi_adjust_cfa_offset 8
  .cfi_rel_offset %rbp, 0
  mov %rsp, %rbp
  .cfi_def_cfa_register %rbp
  push $0                       # the fields of SystemCall, from its last
  .irp name, rcx, r9, r8, r10, rdx, rsi, rdi, rax
  push %\name
  .endr
  mov %rsp, %rdi
  and $-16, %rsp
  sub $256, %rsp
  .irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
  movaps %xmm\n, 16 * \n(%rsp)
  .endr
  call pinwatch_run_hook
  .irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
  movaps 16 * \n(%rsp), %xmm\n
  .endr
  lea -64(%rbp), %rsp
  .irp name, rdi, rsi, rdx, r10, r8, r9, rcx
  pop %\name
  .endr
  .cfi_register %rip, %rcx
  leave
  .cfi_def_cfa %rsp, 136
  .cfi_restore %rbp
  lea 136(%rsp), %rsp
  .cfi_def_cfa_offset 0
  notrack jmp *%rcx
  .cfi_endproc
  .size pinwatch_enter_hook, . - pinwatch_enter_hook
)");

namespace pinwatch::hooks {
namespace {

using namespace std::string_view_literals;  // NOLINT(google-build-using-namespace)

constexpr size_t kSiteBytes = 5;
constexpr auto kSyscall = "\x0f\x05"sv;
constexpr auto kBackToSite = "\xeb\xf9"sv;  // in place of the syscall after a site
constexpr auto kLoadSixthArgument = "\x4c\x8b\x4c\x24\x08\x0f\x05"sv;  // mov 8(%rsp), %r9; syscall
constexpr auto kPushFallocate = "\x68\x1d\x01\x00\x00"sv;              // push $285
constexpr auto kEndbr = "\xf3\x0f\x1e\xfa"sv;
constexpr auto kJumpIndirectly = "\xff\x25"sv;
constexpr uint8_t kMovToEax = 0xb8, kCall = 0xe8, kJump = 0xe9, kRexB = 0x41;

template <class T>
T read(uintptr_t address) {
  T value;
  std::memcpy(&value, pointer_to(address), sizeof(value));
  return value;
}

bool has(uintptr_t address, std::string_view bytes) {
  return std::string_view(pointer_to<char>(address), bytes.size()) == bytes;
}

// The address of the bytes, or 0.
uintptr_t find(Range code, std::string_view bytes) {
  return address_of(memmem(code.pointer(), code.size(), bytes.data(), bytes.size()));
}

// For an instruction that ends with a displacement.
uintptr_t target_after(uintptr_t end) {
  return end + static_cast<uintptr_t>(intptr_t{read<int32_t>(end - 4)});
}

using Instruction = std::array<uint8_t, kSiteBytes>;

struct [[gnu::packed]] StubFields {
  Instruction first;
  std::array<uint8_t, 3> lea;
  uint32_t displacement;
  std::array<uint8_t, 6> jump_to_entry{0xff, 0x25};
  uintptr_t entry;
  std::array<uint8_t, 6> unused{};
};

// A processor fetches two cache lines at different times, so no store can change such a mov at
// once. First the syscall after it becomes a jump back to it. Whatever the mov then loads does no
// harm, and its opcode is changed last. The jump stays, for a thread that has loaded such a value
// and is preempted. tests/model/sites.pml has these steps.
bool write_across_lines(uintptr_t site, std::span<const uint8_t> jump, CodeWriter& writer) {
  const auto step = [&](uintptr_t address, const void* bytes, size_t count) {
    const bool written = writer.write(address, {static_cast<const uint8_t*>(bytes), count});
    CodeWriter::synchronise_cores();
    return written;
  };
  return step(site + kSiteBytes, kBackToSite.data(), kBackToSite.size()) &&
         step(site + 1, &jump[1], kSiteBytes - 1) && step(site, jump.data(), 1);
}

}  // namespace

const size_t kReach = size_t{2000} << 20;

std::optional<Site> find_site(Range code, Site::Shape shape) {
  uintptr_t found = 0;
  if (shape == Site::Shape::kAnyNumber) found = find(code, kLoadSixthArgument);
  if (shape == Site::Shape::kCancellable) {
    const uintptr_t push = find(code, kPushFallocate);
    found = push != 0 ? find({push + kSiteBytes, code.end}, "\xe8") : 0;
    if (found != 0 && target_of_call(found) % 16 != 0) found = 0;
  }
  if (shape != Site::Shape::kFixedNumber) {
    return found != 0 ? std::optional(Site{found, shape}) : std::nullopt;
  }
  for (Range rest{code.start + kSiteBytes, code.end}; (found = find(rest, kSyscall)) != 0;
       rest.start = found + 1) {
    const uintptr_t mov = found - kSiteBytes;
    // With that prefix it would load r8.
    if (read<uint8_t>(mov) == kMovToEax && (mov == code.start || read<uint8_t>(mov - 1) != kRexB)) {
      return Site{mov, shape, read<int32_t>(mov + 1)};
    }
  }
  return std::nullopt;
}

Stub make_stub(const Site& site, uintptr_t place) {
  const auto to = [&](uintptr_t target) { return static_cast<uint32_t>(target - place - 12); };
  if (site.shape == Site::Shape::kCancellable) {
    return std::bit_cast<Stub>(
        StubFields{.first = {0x0f, 0x1f, 0x44, 0, 0},  // nop
                   .lea = {0x4c, 0x8d, 0x05},          // to r8, the fifth argument
                   .displacement = to(target_of_call(site.address)),
                   .entry = reinterpret_cast<uintptr_t>(pinwatch_enter_fallocate)});
  }
  return std::bit_cast<Stub>(
      StubFields{.first = read<Instruction>(site.address),
                 .lea = {0x48, 0x8d, 0x0d},  // to rcx
                 .displacement = to(site.address + kSiteBytes + kSyscall.size()),
                 .entry = reinterpret_cast<uintptr_t>(pinwatch_enter_hook)});
}

bool write_jump(const Site& site, uintptr_t stub, CodeWriter& writer) {
  Instruction bytes{site.shape == Site::Shape::kCancellable ? kCall : kJump};
  const auto displacement = static_cast<uint32_t>(stub - site.address - kSiteBytes);
  std::memcpy(&bytes[1], &displacement, sizeof(displacement));
  if (CodeWriter::is_atomic(Range::clamped(site.address, kSiteBytes))) {
    return writer.write(site.address, bytes);
  }
  return site.shape == Site::Shape::kFixedNumber && write_across_lines(site.address, bytes, writer);
}

uintptr_t target_of_site(uintptr_t address) {
  const uintptr_t end = address + kSiteBytes;
  const bool is_such =
      read<uint8_t>(address) == kJump && (has(end, kSyscall) || has(end, kBackToSite));
  return is_such ? target_after(end) : 0;
}

uintptr_t target_of_call(uintptr_t address) { return target_after(address + kSiteBytes); }

uintptr_t target_of_entry(uintptr_t entry) {
  if (has(entry, kEndbr)) entry += kEndbr.size();
  if (read<uint8_t>(entry) == kJump) return target_after(entry + kSiteBytes);
  if (has(entry, kJumpIndirectly)) return read<uintptr_t>(target_after(entry + 6));
  const bool loads_an_address = (read<uint16_t>(entry) & 0xf8fe) == 0xb848;  // movabs, any register
  return loads_an_address ? read<uintptr_t>(entry + 2) : 0;
}

}  // namespace pinwatch::hooks
