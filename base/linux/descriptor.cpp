#include "base/linux/descriptor.h"

#include <sys/stat.h>

#include <algorithm>

#include "base/scoped.h"

namespace pinwatch {

int out_of_the_way() {
  return static_cast<int>(std::min<size_t>(sys::limit_of(RLIMIT_NOFILE) / 2, 480));
}

int write_without_signals(int descriptor, std::string_view text) {
  const NoSignals no_signals{SIGXFSZ, SIGPIPE};
  long result = 1;
  while (!text.empty() &&
         (result = sys::call(SYS_write, descriptor, text.data(), text.size())) > 0) {
    text.remove_prefix(static_cast<size_t>(result));
  }
  if (result == -EFBIG || result == -EPIPE) {
    const uint64_t raised = uint64_t{1} << ((result == -EFBIG ? SIGXFSZ : SIGPIPE) - 1);
    const timespec no_wait{};
    sys::call(SYS_rt_sigtimedwait, &raised, nullptr, &no_wait, sizeof(raised));
  }
  return result < 0 ? static_cast<int>(result) : 0;
}

uint64_t inode_of(int descriptor) {
  struct stat status {};
  return sys::call(SYS_fstat, descriptor, &status) == 0 ? status.st_ino : 0;
}

void KeptDescriptor::keep(Descriptor descriptor) {
  Descriptor moved(sys::status(SYS_fcntl, descriptor.get(), F_DUPFD_CLOEXEC, out_of_the_way()));
  follow(moved.valid() ? moved.release() : descriptor.release());
}

void KeptDescriptor::follow(int number) {
  inode_.store(inode_of(number), std::memory_order_relaxed);
  number_plus_one_.store(std::max(number + 1, 0), std::memory_order_release);
}

bool KeptDescriptor::still_ours() const {
  const int number = get();
  return number >= 0 && inode_of(number) == inode_.load(std::memory_order_relaxed);
}

bool KeptDescriptor::is_open_in_program() const {
  const auto path = path_with("/proc/self/fd/", get());
  struct stat status {};
  return still_ours() || (sys::call(SYS_newfstatat, AT_FDCWD, path.data(), &status, 0) == 0 &&
                          status.st_ino == inode_.load(std::memory_order_relaxed));
}

void KeptDescriptor::close_if_ours() {
  if (still_ours()) sys::call(SYS_close, get());
  number_plus_one_.store(0, std::memory_order_relaxed);
}

}  // namespace pinwatch
