// Runs a command as a strict container would: without userfaultfd, membarrier and io_uring.
#include <linux/ioctl.h>
#include <linux/userfaultfd.h>

#include "tests/support/process.h"

int main(int /*argc*/, char** argv) try {
  using namespace pinwatch::test;  // NOLINT(google-build-using-namespace)
  for (const int number : {SYS_userfaultfd, SYS_membarrier, SYS_io_uring_setup}) {
    refuse(static_cast<uint32_t>(number));
  }
  refuse_with(SYS_ioctl, 1, USERFAULTFD_IOC_NEW);
  return execv(argv[1], argv + 1);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
