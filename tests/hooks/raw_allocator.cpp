// A program with an allocator of its own, which maps and unmaps each block by a system call
// instruction. It exits with 0 if a freed block is a miss, and a kept one a hit.
#include <pinwatch/pinwatch.h>
#include <sys/mman.h>

#include "base/linux/sys.h"
#include "base/range.h"
#include "tests/support/null_backend.h"

namespace {

using namespace pinwatch;  // NOLINT(google-build-using-namespace)

constexpr size_t kHeader = 4096;

size_t& size_of(void* block) { return static_cast<size_t*>(block)[-1]; }

// As an allocator's assembly has it, with the number loaded last.
#if defined(__x86_64__)
long unmap(uintptr_t address, size_t bytes) {
  long result = 0;
  asm volatile("mov $11, %%eax; syscall"
               : "=a"(result)
               : "D"(address), "S"(bytes)
               : "rcx", "r11", "memory");
  return result;
}
#else
long unmap(uintptr_t address, size_t bytes) {
  register uintptr_t x0 asm("x0") = address;
  register size_t x1 asm("x1") = bytes;
  asm volatile("mov x8, 215; svc 0" : "+r"(x0) : "r"(x1) : "x8", "memory");
  return static_cast<long>(x0);
}
#endif

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

void* malloc(size_t bytes) noexcept {
  static volatile long number = SYS_mmap;  // so that this call is no site
  const long pages = sys::call(number, 0, kHeader + bytes, PROT_READ | PROT_WRITE,
                               MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  void* const block = pointer_to(static_cast<uintptr_t>(pages) + kHeader);
  size_of(block) = bytes;
  return block;
}

// In a second segment of code, beyond a hole, as BOLT leaves a program.
[[gnu::section(".far_code"), gnu::noinline, gnu::flatten]] void free(void* block) noexcept {
  if (block != nullptr) unmap(address_of(block) - kHeader, kHeader + size_of(block));
}

void* calloc(size_t count, size_t bytes) noexcept { return malloc(count * bytes); }

void* aligned_alloc(size_t /*alignment*/, size_t bytes) noexcept { return malloc(bytes); }

void* realloc(void* block, size_t bytes) noexcept {
  void* const copy = malloc(bytes);
  if (block != nullptr) std::memcpy(copy, block, std::min(bytes, size_of(block)));
  free(block);
  return copy;
}

}  // extern "C"
#pragma GCC visibility pop

int main() {
  pinwatch_cache* cache = nullptr;
  if (pinwatch_cache_open(&kNullBackend, nullptr, &cache) != 0) return 1;
  constexpr uint64_t kRounds = 5;
  for (uint64_t round = 0; round < kRounds; ++round) {
    void* const block = malloc(size_t{1} << 20);
    for (int use = 0; use < 2; ++use) {
      pinwatch_lease lease{};
      if (pinwatch_acquire(cache, block, 100, 0, &lease) != 0) return 2;
      pinwatch_release(&lease);
    }
    free(block);
  }
  pinwatch_stats stats{};
  stats.size = sizeof(stats);
  pinwatch_cache_stats(cache, &stats);
  const bool probes = (pinwatch_features() & PINWATCH_ALWAYS_PROBES) != 0;
  return stats.hits == kRounds && stats.invalidations == kRounds && !probes ? 0 : 3;
}
