// Intercepts the driver without patching code: dlsym hands out our cuGetProcAddress, and that hands
// out functions that count. When preloaded into any program, it prints the counts at the exit.

#include "tests/gpu/interposer.h"

#include <dlfcn.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <cstdio>
#include <string_view>
#include <utility>

namespace {

constexpr auto kNames = std::to_array<std::string_view>(
    {"cuMemFree", "cuMemFreeAsync", "cuMemFreeHost", "cuMemUnmap", "cuDevicePrimaryCtxReset"});
#if defined(__x86_64__)
constexpr const char* kOldestGlibc = "GLIBC_2.2.5";
#else
constexpr const char* kOldestGlibc = "GLIBC_2.17";
#endif
constexpr size_t kVariants = 2;  // for the legacy stream and the per-thread one

using Function = int (*)(uint64_t, uint64_t);
using GetProcAddress = int (*)(const char*, void**, int, uint64_t, void*);

std::array<std::atomic<int>, kNames.size()> calls;
std::array<std::atomic<Function>, kNames.size() * kVariants> originals;
std::atomic<GetProcAddress> original_get_proc_address;

template <size_t kIndex>
int count(uint64_t first, uint64_t second) {
  ++calls[kIndex / kVariants];
  return originals[kIndex].load()(first, second);
}

constexpr auto kCounting = []<size_t... kIndex>(std::index_sequence<kIndex...>) {
  return std::array{&count<kIndex>...};
}
(std::make_index_sequence<kNames.size() * kVariants>());

int get_proc_address(const char* name, void** function, int version, uint64_t flags, void* status) {
  const int result = original_get_proc_address.load()(name, function, version, flags, status);
  if (result != 0 || !*function) return result;
  if (*function == reinterpret_cast<void*>(original_get_proc_address.load())) {
    *function = reinterpret_cast<void*>(get_proc_address);
  }
  for (size_t known = 0; known < kNames.size(); ++known) {
    if (kNames[known] != name) continue;
    const size_t index = known * kVariants + (flags == 2 ? 1 : 0);
    originals[index] = reinterpret_cast<Function>(*function);
    *function = reinterpret_cast<void*>(kCounting[index]);
  }
  return result;
}

[[gnu::destructor]] void print_counts() {
  for (size_t known = 0; known < kNames.size(); ++known) {
    if (calls[known]) fprintf(stderr, "%s: %d calls\n", kNames[known].data(), calls[known].load());
  }
}

}  // namespace

int intercepted_calls(const char* name) {
  for (size_t known = 0; known < kNames.size(); ++known) {
    if (kNames[known] == name) return calls[known];
  }
  return -1;
}

extern "C" [[gnu::visibility("default")]] void* dlsym(void* library, const char* name) noexcept {
  static const auto next =
      reinterpret_cast<decltype(&dlsym)>(dlvsym(RTLD_NEXT, "dlsym", kOldestGlibc));
  if (std::string_view(name) != "cuGetProcAddress_v2") return next(library, name);
  void* found = next(library, name);
  if (!found) return nullptr;
  original_get_proc_address = reinterpret_cast<GetProcAddress>(found);
  return reinterpret_cast<void*>(get_proc_address);
}
