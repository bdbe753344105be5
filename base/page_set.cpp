#include "base/page_set.h"

namespace pinwatch {
namespace {

constexpr auto kRelaxed = std::memory_order_relaxed;

template <class Node>
Node* get_or_create(std::atomic<Node*>& link, Arena& arena) {
  Node* node = link.load(std::memory_order_relaxed);
  if (node == nullptr) {
    node = arena.create<Node>();
    link.store(node, std::memory_order_release);  // pairs with the loads in leaf_of()
  }
  return node;
}

}  // namespace

template <class Accept>
bool PageSet::find_word(Range range, Accept accept) const {
  for (Range rest = range.intersection({0, kLimit}).units(); !rest.empty();) {
    const bool has_branch =
        branches_[rest.start / kPerBranch].load(std::memory_order_relaxed) != nullptr;
    const Range node =
        Range{rest.start, rest.start + 1}.aligned(has_branch ? kPerLeaf : kPerBranch);
    Leaf* leaf = has_branch ? leaf_of(rest.start) : nullptr;
    for (Range bits = rest.intersection(node); leaf != nullptr && !bits.empty();) {
      const size_t first = bits.start % kPerWord;
      const size_t count = std::min(bits.size(), kPerWord - first);
      const uint64_t mask = UINT64_MAX >> (kPerWord - count) % kPerWord << first;
      if (accept((*leaf)[bits.start % kPerLeaf / kPerWord], mask)) return true;
      bits.start += count;
    }
    rest = rest.after(node);
  }
  return false;
}

bool PageSet::add(Range range, Arena& arena) {
  if (range.end > kLimit) return false;
  const Range units = range.units().aligned(kPerLeaf);
  for (uintptr_t unit = units.start; unit < units.end; unit += kPerLeaf) {
    Branch* branch = get_or_create(branches_[unit / kPerBranch], arena);
    if (branch == nullptr ||
        get_or_create((*branch)[unit / kPerLeaf % kLeaves], arena) == nullptr) {
      return false;
    }
  }
  find_word(range, [](auto& word, uint64_t mask) {
    word.store(word.load(kRelaxed) | mask, kRelaxed);
    return false;
  });
  return true;
}

void PageSet::remove(Range range) {
  find_word(range, [](auto& word, uint64_t mask) {
    word.store(word.load(kRelaxed) & ~mask, kRelaxed);
    return false;
  });
}

bool PageSet::overlaps(Range range) const {
  return find_word(range,
                   [](auto& word, uint64_t mask) { return (word.load(kRelaxed) & mask) != 0; });
}

}  // namespace pinwatch
