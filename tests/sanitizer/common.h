// For the programs with planted bugs. marks.py says what their comments mean.
#pragma once

#include <malloc.h>
#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>

// A block of the first size lies in glibc's heap, and one of the second has a mapping of its own.
inline constexpr size_t kSmall = 8192;
inline constexpr size_t kLarge = 256 << 10;

inline void need(bool holds, int line = __builtin_LINE()) {
  if (holds) return;
  std::printf("line %d failed\n", line);
  std::exit(3);
}

inline void fix_the_threshold() { mallopt(M_MMAP_THRESHOLD, kLarge / 2); }

inline char* allocate(size_t bytes) { return static_cast<char*>(std::calloc(1, bytes)); }

inline char* map_pages(size_t bytes, int flags = MAP_PRIVATE) {
  void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags | MAP_ANONYMOUS, -1, 0);
  need(pages != MAP_FAILED);
  return static_cast<char*>(pages);
}
