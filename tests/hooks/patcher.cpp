#include "tests/hooks/patcher.h"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <bit>

#include "tests/support/memory.h"

namespace pinwatch::test::patcher {
namespace {

#if defined(__x86_64__)
using Jump = std::array<uint8_t, 13>;
Jump jump_to(uintptr_t target) {
  Jump jump{0x49, 0xbb, 0, 0, 0, 0, 0, 0, 0, 0, 0x41, 0xff, 0xe3};  // through r11
  std::memcpy(&jump[2], &target, sizeof(target));
  return jump;
}

long unmap_by_an_instruction(void* address, size_t bytes) {
  long result = 0;
  asm volatile("mov $11, %%eax; syscall"
               : "=a"(result)
               : "D"(address), "S"(bytes)
               : "rcx", "r11", "memory");
  return result;
}
#else
using Jump = std::array<uint32_t, 4>;
Jump jump_to(uintptr_t target) {  // through x16
  return {0x58000050, 0xd61f0200, static_cast<uint32_t>(target),
          static_cast<uint32_t>(target >> 32)};
}

long unmap_by_an_instruction(void* address, size_t bytes) {
  return sys::call(SYS_munmap, address, bytes);
}
#endif

Jump saved;
Forwards forwards;
std::array<std::atomic<const void*>, 4096> seen;
std::atomic<size_t> calls{0};

int unmap(void* address, size_t bytes) {
  seen.at(calls++ % seen.size()) = address;
  if (forwards == Forwards::kThroughSyscall) {
    return static_cast<int>(syscall(SYS_munmap, address, bytes));
  }
  static volatile long number = SYS_munmap;
  const long result = forwards == Forwards::kByAnInstruction
                          ? unmap_by_an_instruction(address, bytes)
                          : sys::call(number, address, bytes);
  return result == 0 ? 0 : -1;
}

Jump exchange_entry(const Jump& wanted, bool closes) {
  void* const entry = dlsym(RTLD_NEXT, "munmap");
  const Range pages = Range::clamped(address_of(entry), sizeof(Jump)).pages();
  must(mprotect(pages.pointer(), pages.size(), kReadWrite | PROT_EXEC) == 0, "mprotect");
  Jump old;
  std::memcpy(&old, entry, sizeof(old));
  std::memcpy(entry, &wanted, sizeof(wanted));
  __builtin___clear_cache(static_cast<char*>(entry), static_cast<char*>(entry) + sizeof(Jump));
  if (closes) must(mprotect(pages.pointer(), pages.size(), PROT_READ | PROT_EXEC) == 0, "mprotect");
  return old;
}

}  // namespace

void patch(Forwards how, bool closes) {
  forwards = how;
  saved = exchange_entry(jump_to(reinterpret_cast<uintptr_t>(unmap)), closes);
}

void restore() { exchange_entry(saved, true); }

int calls_for(const void* address) {
  return static_cast<int>(std::count(seen.begin(), seen.end(), address));
}

}  // namespace pinwatch::test::patcher
