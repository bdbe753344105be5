#pragma once

#include <algorithm>

#include "base/range.h"

namespace pinwatch {

// An object joins several trees by deriving from one node for each, told apart by Tag.
template <class Tag>
struct IntervalNode {
  Range key;  // fixed while the node is in a tree
  IntervalNode* left = nullptr;
  IntervalNode* right = nullptr;
  uintptr_t highest_end = 0;
};

// Ranges that may overlap, in order of their start. An intrusive treap: it never allocates, and all
// bytes zero is an empty one. Not thread-safe.
template <class T, class Tag = T>
class IntervalTree {
 public:
  using Node = IntervalNode<Tag>;

  void insert(T& item) { insert(root_, item); }
  void remove(T& item) { remove(root_, item); }

  // The first item that overlaps `range` and satisfies `accept`, which must not change the tree.
  template <class Accept>
  T* find(Range range, Accept accept) const {
    return range.empty() ? nullptr : find(root_, range, accept);
  }

  [[nodiscard]] T* first(Range range = Range::everything()) const {
    return find(range, [](const T&) { return true; });
  }

  template <class Visit>
  void for_each(Range range, Visit visit) const {
    find(range, [&](T& item) {
      visit(item);
      return false;
    });
  }

  // Visits the parts of `range` that no item covers. `cover` gives what an item covers: the pages
  // of its key, or nothing.
  template <class Cover, class Visit>
  void for_each_gap(Range range, Cover cover, Visit visit) const {
    Range rest = range;
    find(range, [&](T& item) {
      const Range covered = cover(item);
      if (covered.empty()) return false;
      if (!rest.before(covered).empty()) visit(rest.before(covered));
      rest = rest.after(covered);
      return rest.empty();
    });
    if (!rest.empty()) visit(rest);
  }

 private:
  // A hash of the node's address stands in for a stored random number.
  static uint64_t priority(const Node* node) {
    const uint64_t value = address_of(node) * 0x9e3779b97f4a7c15;
    return (value ^ value >> 32) * 0xd6e8feb86659fd93;
  }

  static bool precedes(const Node& a, const Node& b) {
    return a.key.start != b.key.start ? a.key.start < b.key.start : address_of(&a) < address_of(&b);
  }

  static Node* refresh(Node* node) {
    node->highest_end = node->key.end;
    for (const Node* child : {node->left, node->right}) {
      if (child != nullptr) node->highest_end = std::max(node->highest_end, child->highest_end);
    }
    return node;
  }

  static void split(Node* tree, const Node& pivot, Node*& low, Node*& high) {
    if (tree == nullptr) {
      low = high = nullptr;
    } else if (precedes(*tree, pivot)) {
      split(tree->right, pivot, tree->right, high);
      low = refresh(tree);
    } else {
      split(tree->left, pivot, low, tree->left);
      high = refresh(tree);
    }
  }

  static Node* join(Node* low, Node* high) {
    if (low == nullptr) return high;
    if (high == nullptr) return low;
    if (priority(low) > priority(high)) {
      low->right = join(low->right, high);
      return refresh(low);
    }
    high->left = join(low, high->left);
    return refresh(high);
  }

  static void insert(Node*& root, Node& node) {
    Node** place = &root;
    for (const uint64_t own = priority(&node); *place != nullptr && own <= priority(*place);) {
      Node& above = **place;
      above.highest_end = std::max(above.highest_end, node.key.end);
      place = precedes(node, above) ? &above.left : &above.right;
    }
    split(*place, node, node.left, node.right);
    *place = refresh(&node);
  }

  static void remove(Node*& tree, Node& node) {
    if (tree == nullptr) return;
    if (tree == &node) {
      tree = join(node.left, node.right);
    } else {
      remove(precedes(node, *tree) ? tree->left : tree->right, node);
      if (tree->highest_end == node.key.end) refresh(tree);
    }
  }

  template <class Accept>
  static T* find(Node* tree, Range range, Accept& accept) {
    for (; tree != nullptr && tree->highest_end > range.start; tree = tree->right) {
      if (T* found = find(tree->left, range, accept)) return found;
      if (tree->key.start >= range.end) break;
      if (tree->key.end > range.start && accept(static_cast<T&>(*tree))) {
        return static_cast<T*>(tree);
      }
    }
    return nullptr;
  }

  Node* root_ = nullptr;
};

}  // namespace pinwatch
