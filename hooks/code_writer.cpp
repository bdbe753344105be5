#include "hooks/code_writer.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>

#include "base/threads.h"

namespace pinwatch::hooks {
namespace {

#if defined(__x86_64__)
constexpr size_t kAtomicUnit = 64;  // a store is atomic anywhere within a cache line
bool kernel_may_write() { return count_threads() == 1; }
#else
constexpr size_t kAtomicUnit = sizeof(uint64_t);
bool kernel_may_write() { return true; }
#endif

constexpr int kRegisterToSynchroniseCores = 64, kSynchroniseCores = 32;  // commands of membarrier

bool protect(const Mapping& mapping, int added) {
  const int protection = PROT_READ | (mapping.executable ? PROT_EXEC : 0) | added;
  return mapping.range.empty() || mapping.writable ||
         sys::call(SYS_mprotect, mapping.range.start, mapping.range.size(), protection) == 0;
}

// It stores a whole word that has the bytes, and lies in their unit.
void store_at_once(Range place, const uint8_t* bytes) {
  const uintptr_t start =
      std::min(place.start, round_up(place.end, kAtomicUnit) - sizeof(uint64_t));
  uint64_t word = 0;
  std::memcpy(&word, pointer_to(start), sizeof(word));
  std::memcpy(reinterpret_cast<uint8_t*>(&word) + (place.start - start), bytes, place.size());
  __atomic_store_n(pointer_to<uint64_t>(start), word, __ATOMIC_SEQ_CST);
}

}  // namespace

CodeWriter::~CodeWriter() {
  for (const Mapping& mapping : opened_) protect(mapping, 0);
  if (has_written_) synchronise_cores();
}

bool CodeWriter::is_atomic(Range bytes) {
  return bytes.size() <= sizeof(uint64_t) && bytes.aligned(kAtomicUnit).size() == kAtomicUnit;
}

bool CodeWriter::write(uintptr_t address, std::span<const uint8_t> bytes) {
  if (!std::exchange(has_written_, true) && kernel_may_write()) {
    memory_ = Descriptor::open("/proc/thread-self/mem", O_WRONLY);
  }
  if (memory_.valid() && sys::call(SYS_pwrite64, memory_.get(), bytes.data(), bytes.size(),
                                   address) == std::ssize(bytes)) {
    return true;
  }
  const Range place = Range::clamped(address, bytes.size());
  if (!make_writable(place)) return false;
  if (is_atomic(place)) {
    store_at_once(place, bytes.data());
  } else {
    std::ranges::copy(bytes, pointer_to<uint8_t>(address));
  }
  __builtin___clear_cache(pointer_to<char>(place.start), pointer_to<char>(place.end));
  return true;
}

// Without /proc, the pages are taken for code. Another patcher may have split their mapping.
bool CodeWriter::make_writable(Range bytes) {
  const auto has_first = [&](const Mapping& mapping) {
    return mapping.range.contains(Range::clamped(bytes.start, 1));
  };
  const auto* known = std::ranges::find_if(opened_, has_first);
  if (known == opened_.end()) {
    Mapping mapping;
    if (MappingReader().find(bytes.start, mapping) != 0) {
      mapping = {.range = bytes.pages(), .executable = true};
    }
    if (!protect(mapping, PROT_WRITE)) return false;
    Mapping& oldest = opened_.at(next_++ % opened_.size());
    protect(std::exchange(oldest, mapping), 0);
    known = &oldest;
  }
  const Range rest = bytes.after(known->range);
  return rest.empty() || make_writable(rest);
}

void CodeWriter::synchronise_cores() {
  if (count_threads() == 1 || sys::call(SYS_membarrier, kSynchroniseCores, 0) != -EPERM) return;
  sys::call(SYS_membarrier, kRegisterToSynchroniseCores, 0);
  sys::call(SYS_membarrier, kSynchroniseCores, 0);
}

}  // namespace pinwatch::hooks
