#pragma once

#include "base/containers/arena.h"
#include "base/containers/interval_tree.h"

namespace pinwatch {

// Finds objects by a number below UINT64_MAX, which several may share. Like the tree under it, it
// never allocates and all bytes zero is an empty one.
template <class T, class Tag = T>
class Index {
 public:
  static uint64_t number_of(const IntervalNode<Tag>& item) { return item.key.start; }

  void insert(T& item, uint64_t number) {
    static_cast<IntervalNode<Tag>&>(item).key = Range::clamped(number, 1);
    tree_.insert(item);
  }
  void remove(T& item) { tree_.remove(item); }
  void renumber(T& item, uint64_t number) {
    remove(item);
    insert(item, number);
  }

  [[nodiscard]] T* find(uint64_t number) const { return tree_.first(Range::clamped(number, 1)); }

  template <class Accept>
  T* find(uint64_t number, Accept accept) const {
    return tree_.find(Range::clamped(number, 1), accept);
  }

  template <class Accept>
  T* find_if(Accept accept) const {
    return tree_.find(Range::everything(), accept);
  }

  // `visit` must not change the index.
  template <class Visit>
  void for_each(Visit visit) const {
    tree_.for_each(Range::everything(), visit);
  }

 private:
  IntervalTree<T, Tag> tree_;
};

// An Index that also allocates its objects, from an arena.
template <class T>
class Table : public Index<T> {
 public:
  // Returns a new T{}, or null if there is no memory.
  T* add(uint64_t number, Arena& arena) {
    T* item = spares_.take(arena);
    if (item != nullptr) this->insert(*item = T(), number);
    return item;
  }

  void erase(T& item) {
    this->remove(item);
    spares_.give_back(&item);
  }

 private:
  Pool<T> spares_{};
};

}  // namespace pinwatch
