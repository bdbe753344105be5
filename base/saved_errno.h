#pragma once

#include <cerrno>

namespace pinwatch {

class SavedErrno {
 public:
  SavedErrno() = default;
  ~SavedErrno() { errno = value_; }
  SavedErrno(const SavedErrno&) = delete;
  SavedErrno& operator=(const SavedErrno&) = delete;

 private:
  int value_ = errno;
};

}  // namespace pinwatch
