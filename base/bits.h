#pragma once

#include <atomic>

#include "base/range.h"

namespace pinwatch {

// A view of a bitmap that one thread at a time writes while any thread reads. A Range here holds
// bit numbers. Accesses are relaxed: the user orders them.
class Bits {
 public:
  using Word = std::atomic<uint64_t>;
  static constexpr size_t kPerWord = 64;

  static constexpr size_t bytes_for(size_t bits) { return round_up(bits, kPerWord) / 8; }

  explicit Bits(Word* words) : words_(words) {}

  [[nodiscard]] bool any(Range bits) const {
    return find(bits, [](const Word& word, uint64_t mask) { return (read(word) & mask) != 0; });
  }

  [[nodiscard]] bool all(Range bits) const {
    return !find(bits, [](const Word& word, uint64_t mask) { return (~read(word) & mask) != 0; });
  }

  void assign(Range bits, bool value) const {
    const auto assign_some = [&](Range some) {
      find(some, [value](Word& word, uint64_t mask) {
        word.store(value ? read(word) | mask : read(word) & ~mask, std::memory_order_relaxed);
        return false;
      });
    };
    const Range whole{round_up(bits.start, kPerWord), round_down(bits.end, kPerWord)};
    if (whole.empty()) return assign_some(bits);
    assign_some(bits.before(whole));
    Word* const end = words_ + whole.end / kPerWord;
#pragma GCC unroll 8
    for (Word* word = words_ + whole.start / kPerWord; word != end; ++word) {
      word->store(value ? UINT64_MAX : 0, std::memory_order_relaxed);
    }
    assign_some(bits.after(whole));
  }

 private:
  static uint64_t read(const Word& word) { return word.load(std::memory_order_relaxed); }

  template <class Accept>
  bool find(Range bits, Accept accept) const {
    if (bits.empty()) return false;
    const size_t last = (bits.end - 1) / kPerWord;
    uint64_t mask = UINT64_MAX << (bits.start % kPerWord);
    for (size_t index = bits.start / kPerWord; index < last; ++index, mask = UINT64_MAX) {
      if (accept(words_[index], mask)) return true;
    }
    return accept(words_[last], mask & (UINT64_MAX >> (kPerWord - 1 - (bits.end - 1) % kPerWord)));
  }

  Word* words_;
};

}  // namespace pinwatch
