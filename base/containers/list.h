#pragma once

namespace pinwatch {

template <class T>
struct ListLink {
  T* previous = nullptr;
  T* next = nullptr;
};

// An intrusive doubly linked list. It never allocates, and all bytes zero is an empty one.
template <class T, ListLink<T> T::*Link>
class List {
 public:
  [[nodiscard]] bool empty() const { return first_ == nullptr; }
  [[nodiscard]] T* first() const { return first_; }
  [[nodiscard]] T* last() const { return last_; }
  static T* next(const T& item) { return (item.*Link).next; }
  static T* previous(const T& item) { return (item.*Link).previous; }

  void append(T& item) {
    item.*Link = {last_, nullptr};
    (last_ != nullptr ? (last_->*Link).next : first_) = &item;
    last_ = &item;
  }

  void prepend(T& item) {
    item.*Link = {nullptr, first_};
    (first_ != nullptr ? (first_->*Link).previous : last_) = &item;
    first_ = &item;
  }

  void remove(T& item) {
    const ListLink<T> link = item.*Link;
    (link.previous != nullptr ? (link.previous->*Link).next : first_) = link.next;
    (link.next != nullptr ? (link.next->*Link).previous : last_) = link.previous;
  }

  // Removes the first item and returns it, or returns null.
  T* take_first() {
    T* item = first_;
    if (item != nullptr) remove(*item);
    return item;
  }

  // `visit` may remove the item that it is given.
  template <class Visit>
  void for_each(Visit visit) const {
    for (T* item = first_; item != nullptr;) {
      T* following = next(*item);
      visit(*item);
      item = following;
    }
  }

 private:
  T* first_ = nullptr;
  T* last_ = nullptr;
};

}  // namespace pinwatch
