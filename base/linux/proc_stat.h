#pragma once

#include <array>
#include <charconv>
#include <string_view>

#include "base/linux/descriptor.h"

namespace pinwatch {

// A stat file of /proc, with the field numbers of proc(5).
class ProcStat {
 public:
  ProcStat(int folder, const char* thread) {
    const Descriptor own(sys::status(SYS_openat, folder, thread, O_PATH | O_CLOEXEC));
    const Descriptor file(sys::status(SYS_openat, own.get(), "stat", O_RDONLY | O_CLOEXEC));
    read(file.get());
  }
  explicit ProcStat(int file) { read(file); }

  [[nodiscard]] bool valid() const { return text().find(')') != std::string_view::npos; }
  [[nodiscard]] int id() const { return to_number<int>(text()); }
  [[nodiscard]] std::string_view name() const {
    return {buffer_.data() + text().find('(') + 1, buffer_.data() + text().rfind(')')};
  }
  [[nodiscard]] bool has_ended() const { return field(3).starts_with('Z'); }
  [[nodiscard]] bool is_the_kernels() const {
    constexpr unsigned kIoWorker = 0x10;
    constexpr unsigned kUserWorker = 0x4000;
    const auto flags = to_number<unsigned>(field(9));
    // Before Linux 6.4 the second bit had another meaning, so the name of a vhost worker decides.
    return (flags & kIoWorker) != 0 || ((flags & kUserWorker) != 0 && name().starts_with("vhost-"));
  }
  [[nodiscard]] int threads() const { return to_number<int>(field(20)); }

 private:
  void read(int file) { sys::call(SYS_pread64, file, buffer_.data(), buffer_.size() - 1, 0); }

  template <class Number>
  static Number to_number(std::string_view digits) {
    Number number = 0;
    std::from_chars(digits.begin(), digits.end(), number);
    return number;
  }

  [[nodiscard]] std::string_view text() const { return buffer_.data(); }

  // The name is the second field, and ends with the last bracket.
  [[nodiscard]] std::string_view field(int number) const {
    std::string_view rest = text();
    rest.remove_prefix(rest.rfind(')') + 1);
    for (int skipped = 3; skipped <= number; ++skipped) rest.remove_prefix(rest.find(' ') + 1);
    return rest;
  }

  std::array<char, 1024> buffer_{};
};

}  // namespace pinwatch
