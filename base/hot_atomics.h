// Atomic accesses for the hit path. Compilers never fold an atomic access into the instruction that
// uses it, so on x86-64 these spell that one instruction out. Loads acquire. The writes are for a
// value that only the calling thread writes at the time.
#pragma once

#include <atomic>
#include <cstdint>

#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__) && !defined(__clang_analyzer__)
#define PINWATCH_SPELL_OUT 1
#else
#define PINWATCH_SPELL_OUT 0
#endif

namespace pinwatch::hot {

using Word = std::atomic<uint64_t>;

[[gnu::always_inline]] inline bool equals(const Word& word, uint64_t value) {
#if PINWATCH_SPELL_OUT
  bool equal;
  asm volatile("cmpq %2, %1" : "=@ccz"(equal) : "m"(word), "re"(value) : "memory");
  return equal;
#else
  return word.load(std::memory_order_acquire) == value;
#endif
}

[[gnu::always_inline]] inline uint64_t plus(uint64_t value, const Word& word) {
#if PINWATCH_SPELL_OUT
  asm volatile("addq %1, %0" : "+r"(value) : "m"(word) : "cc", "memory");
  return value;
#else
  return value + word.load(std::memory_order_acquire);
#endif
}

[[gnu::always_inline]] inline uint64_t masked(uint64_t value, const Word& mask) {
#if PINWATCH_SPELL_OUT
  asm volatile("andq %1, %0" : "+r"(value) : "m"(mask) : "cc", "memory");
  return value;
#else
  return value & mask.load(std::memory_order_acquire);
#endif
}

[[gnu::always_inline]] inline void increment(Word& word) {
#if PINWATCH_SPELL_OUT
  asm volatile("incq %0" : "+m"(word) : : "cc");
#else
  word.store(word.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
#endif
}

inline constexpr uint64_t kTopBit = uint64_t{1} << 63;

// The rest of the top byte must be zero.
[[gnu::always_inline]] inline void set_top_bit(Word& word) {
#if PINWATCH_SPELL_OUT
  asm volatile("movb $0x80, %0" : "=m"(reinterpret_cast<unsigned char*>(&word)[7]) : : "memory");
#else
  word.store(word.load(std::memory_order_relaxed) | kTopBit, std::memory_order_relaxed);
#endif
}

}  // namespace pinwatch::hot
