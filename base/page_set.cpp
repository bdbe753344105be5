#include "base/page_set.h"

namespace pinwatch {
namespace {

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
bool PageSet::find_leaf(Range range, Accept accept) const {
  for (Range rest = range.intersection({0, kLimit}).units(); !rest.empty();) {
    const bool has_branch =
        branches_[rest.start / kPerBranch].load(std::memory_order_relaxed) != nullptr;
    const Range node =
        Range{rest.start, rest.start + 1}.aligned(has_branch ? kPerLeaf : kPerBranch);
    Leaf* leaf = has_branch ? leaf_of(rest.start) : nullptr;
    if (leaf != nullptr &&
        accept(Bits(leaf->data()), rest.intersection(node).rebased(node.start, 0))) {
      return true;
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
  find_leaf(range, [](Bits leaf, Range bits) {
    leaf.assign(bits, true);
    return false;
  });
  return true;
}

void PageSet::remove(Range range) {
  find_leaf(range, [](Bits leaf, Range bits) {
    leaf.assign(bits, false);
    return false;
  });
}

bool PageSet::overlaps_many(Range range) const {
  return find_leaf(range, [](Bits leaf, Range bits) { return leaf.any(bits); });
}

}  // namespace pinwatch
