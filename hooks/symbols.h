// The hooked symbols, and the definition that each forwards to.
#pragma once

#include <link.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <string_view>

#include "base/checks.h"

namespace pinwatch::hooks {

inline constexpr auto kSymbols = std::to_array<std::string_view>({
    "free",          "__libc_free",      "realloc",  "__libc_realloc", "mmap",        "mmap64",
    "__mmap",        "munmap",           "__munmap", "mremap",         "madvise",     "__madvise",
    "posix_madvise", "process_madvise",  "brk",      "sbrk",           "__sbrk",      "shmat",
    "shmdt",         "remap_file_pages", "truncate", "truncate64",     "ftruncate",   "ftruncate64",
    "fallocate",     "fallocate64",      "syscall",  "pthread_create", "thrd_create", "mprotect",
    "ioctl",         "unshare",          "setns",    "capset",         "mlock",       "munlock",
    "malloc_trim",   "pkey_mprotect",
});

// The hooks on the dynamic loader. They end in a jump, and find their successors themselves.
inline constexpr auto kLoaderSymbols =
    std::to_array<std::string_view>({"dlsym", "dlvsym", "dlopen", "dlmopen"});

// Both lists, in that order.
inline constexpr auto kHookedNames = [] {
  std::array<std::string_view, kSymbols.size() + kLoaderSymbols.size()> names;
  std::ranges::copy(kLoaderSymbols, std::ranges::copy(kSymbols, names.begin()).out);
  return names;
}();

constexpr bool is_allocator_symbol(std::string_view name) {
  return name.ends_with("free") || name.ends_with("realloc");
}

// A name from the first list. Any other does not compile.
class Symbol {
 public:
  consteval Symbol(const char* name) {  // NOLINT(google-explicit-constructor)
    while (kSymbols.at(index_) != name) ++index_;
  }
  [[nodiscard]] constexpr size_t index() const { return index_; }

 private:
  size_t index_ = 0;
};

struct Successor {
  // Pairs with the store in set_successor(), after which `is_glibc` is set.
  std::atomic<void*> function{nullptr};
  std::atomic<bool> is_glibc{false};
};

[[gnu::visibility("hidden")]] extern std::array<Successor, kSymbols.size()> successors;

// Null if there is none.
void* resolve(size_t index);

template <class Function>
Function* next_if_known(Symbol symbol) {
  return reinterpret_cast<Function*>(
      successors[symbol.index()].function.load(std::memory_order_acquire));
}

template <class Function>
Function* next(Symbol symbol) {
  auto* function = next_if_known<Function>(symbol);
  return function != nullptr ? function : reinterpret_cast<Function*>(resolve(symbol.index()));
}

// Calls a function that is not ours, and so need not keep the rules of a hook.
template <class Function, class... Arguments>
auto call_out(Function* function, Arguments... arguments) {
  const checks::NotInHook not_in_hook;
  return function(arguments...);
}

// False until next() has been called for it.
inline bool next_is_glibc(Symbol symbol) {
  return successors[symbol.index()].is_glibc.load(std::memory_order_relaxed);
}

// Before glibc 2.34, a library can put another allocator behind glibc's functions at any time, by
// setting __free_hook and its kin. That variable is known once next_is_glibc() is true.
[[gnu::visibility("hidden")]] extern std::atomic<void**>
    free_hook;  // set_successor() pairs with next()
inline bool glibc_is_overridden() {
  void** const variable = free_hook.load(std::memory_order_relaxed);
  return variable != nullptr && __atomic_load_n(variable, __ATOMIC_RELAXED) != nullptr;
}

void set_successor(size_t index, void* function);

// Data of glibc's. The address of one of its functions can be a stub in the program.
const void* in_glibc_for_certain();

bool is_pinwatch(const link_map* object);

}  // namespace pinwatch::hooks
