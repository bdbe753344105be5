// Runs a command as a strict container would: without userfaultfd, membarrier and io_uring.
// With --linux-4.18 it refuses what that kernel lacks instead, and gives an old version number.
// With --userfaultfd it refuses only that, and with --writing-code each way to change code.
#include <fcntl.h>
#include <linux/ioctl.h>
#include <linux/userfaultfd.h>
#include <sys/personality.h>

#include "tests/support/process.h"

using namespace pinwatch;        // NOLINT(google-build-using-namespace)
using namespace pinwatch::test;  // NOLINT(google-build-using-namespace)

namespace {

void be_a_strict_container() {
  for (const int number : {SYS_userfaultfd, SYS_membarrier, SYS_io_uring_setup}) {
    refuse(static_cast<uint32_t>(number));
  }
}

void be_linux_4_18() {
  constexpr uint32_t kFirstNewerCall = 424;
  install_filter({BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                  BPF_JUMP(BPF_JMP | BPF_JGE | BPF_K, kFirstNewerCall, 0, 1),
                  BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | ENOSYS),
                  BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)},
                 0);
  for (uint32_t advice = MADV_COLD; advice <= MADV_DONTNEED_LOCKED + 1; ++advice) {
    refuse_with(SYS_madvise, 2, advice, EINVAL);
  }
  refuse_with(SYS_userfaultfd, 0, O_CLOEXEC | O_NONBLOCK | linux_abi::kUffdUserModeOnly, EINVAL);
  refuse_with(SYS_ioctl, 1, UFFDIO_API, EINVAL);  // as it does for write protection
  refuse_mapping_queries();
  must(personality(UNAME26) >= 0, "personality");
}

}  // namespace

int main(int argc, char** argv) try {
  const std::string_view option = argc > 1 ? argv[1] : "";
  if (option == "--writing-code") {
    refuse(SYS_pwrite64);
    refuse_with(SYS_mprotect, 2, PROT_READ | PROT_WRITE | PROT_EXEC);
  } else if (option == "--userfaultfd") {
    refuse(SYS_userfaultfd);
  } else {
    option == "--linux-4.18" ? be_linux_4_18() : be_a_strict_container();
  }
  refuse_with(SYS_ioctl, 1, linux_abi::kUffdNewDescriptor);
  argv += option.starts_with("--") ? 2 : 1;
  return execv(argv[0], argv);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
