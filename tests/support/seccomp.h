// Makes the kernel refuse a system call.
#pragma once

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>

#include <vector>

#include "tests/support/memory.h"

namespace pinwatch::test {

inline constexpr unsigned kNewListener = 8;  // SECCOMP_FILTER_FLAG_NEW_LISTENER, since Linux 5.0

// Returns the listener's descriptor, if the flags ask for one.
inline int install_filter(std::vector<sock_filter> program, unsigned flags) {
  const sock_fprog filter{static_cast<unsigned short>(program.size()), program.data()};
  must(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0, "no new privileges");
  const long result = sys::call(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags, &filter);
  must((flags & kNewListener) != 0 ? result >= 0 : result == 0, "seccomp");
  return static_cast<int>(result);
}

// Takes `action` for a system call if the low half of one argument has this value.
inline std::vector<sock_filter> filter_with(uint32_t number, uint32_t argument, uint32_t value,
                                            uint32_t action) {
  return {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
          BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, number, 0, 3),
          BPF_STMT(BPF_LD | BPF_W | BPF_ABS,
                   static_cast<uint32_t>(offsetof(seccomp_data, args)) + 8 * argument),
          BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, value, 0, 1),
          BPF_STMT(BPF_RET | BPF_K, action),
          BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)};
}

// For every thread, from now on.
inline void refuse(uint32_t number, uint32_t error = EPERM) {
  install_filter({BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                  BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, number, 0, 1),
                  BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | error),
                  BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)},
                 SECCOMP_FILTER_FLAG_TSYNC);
}

// The same, if the low half of one argument has this value.
inline void refuse_with(uint32_t number, uint32_t argument, uint32_t value,
                        uint32_t error = EPERM) {
  install_filter(filter_with(number, argument, value, SECCOMP_RET_ERRNO | error),
                 SECCOMP_FILTER_FLAG_TSYNC);
}

// As a kernel before Linux 6.11 does, which has no PROCMAP_QUERY.
inline void refuse_mapping_queries() { refuse_with(SYS_ioctl, 1, 0xc0686611, ENOTTY); }

}  // namespace pinwatch::test
