#include "base/linux/descriptor.h"

#include <sys/resource.h>
#include <sys/stat.h>

#include <algorithm>

namespace pinwatch {

int out_of_the_way() {
  rlimit limit{};
  sys::call(SYS_prlimit64, 0, RLIMIT_NOFILE, nullptr, &limit);
  return static_cast<int>(std::min<rlim_t>(limit.rlim_cur / 2, 480));
}

uint64_t inode_of(int descriptor) {
  struct stat status {};
  return sys::call(SYS_fstat, descriptor, &status) == 0 ? status.st_ino : 0;
}

void KeptDescriptor::keep(Descriptor descriptor) {
  Descriptor moved(sys::status(SYS_fcntl, descriptor.get(), F_DUPFD_CLOEXEC, out_of_the_way()));
  const int number = moved.valid() ? moved.release() : descriptor.release();
  inode_.store(inode_of(number), std::memory_order_relaxed);
  number_.store(std::max(number, -1), std::memory_order_release);
}

bool KeptDescriptor::still_ours() const {
  const int number = get();
  return number >= 0 && inode_of(number) == inode_.load(std::memory_order_relaxed);
}

void KeptDescriptor::close_if_ours() {
  if (still_ours()) sys::call(SYS_close, get());
  number_.store(-1, std::memory_order_relaxed);
}

}  // namespace pinwatch
