// Structs of the C interface that start with their own size, and so can grow.
#pragma once

#include <algorithm>
#include <cerrno>
#include <cstddef>
#include <cstring>

namespace pinwatch {

// No version of any struct will be this large: such a size was never set.
inline constexpr size_t kLargestStruct = 4096;

// `oldest` is the size of the struct in its first version. Fields that the caller lacks become
// zero.
template <class T>
int copy_in(const T* theirs, size_t oldest, T& ours) {
  ours = {};
  if (theirs == nullptr) return 0;
  const size_t size = theirs->size;
  if (size < oldest) return -EINVAL;
  if (size > kLargestStruct) return -E2BIG;
  const auto* bytes = reinterpret_cast<const unsigned char*>(theirs);
  const size_t known = std::min(size, sizeof(T));
  if (std::any_of(bytes + known, bytes + size, [](unsigned char byte) { return byte != 0; })) {
    return -E2BIG;
  }
  std::memcpy(&ours, theirs, known);
  return 0;
}

// A field that is zero means its default.
template <class T>
T value_or(T value, T fallback) {
  return value != 0 ? value : fallback;
}

// Fields that only the caller knows become zero.
template <class T>
int copy_out(T ours, size_t oldest, T* theirs) {
  if (theirs == nullptr || theirs->size < oldest) return -EINVAL;
  if (theirs->size > kLargestStruct) return -E2BIG;
  ours.size = theirs->size;
  std::memset(theirs, 0, ours.size);
  std::memcpy(theirs, &ours, std::min(ours.size, sizeof(T)));
  return 0;
}

}  // namespace pinwatch
