// The parts of Linux's interface that are newer than the headers of Linux 4.18 and glibc 2.28. A
// binary that is built with those must still use them on a kernel that has them. The numbers are
// the same on x86-64 and AArch64.
#pragma once

#include <linux/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include <cstdint>

#ifndef SYS_io_uring_setup
#define SYS_io_uring_setup 425
#define SYS_io_uring_register 427
#endif
#ifndef SYS_pidfd_open
#define SYS_pidfd_open 434
#endif
#ifndef SYS_clone3
#define SYS_clone3 435
#endif
#ifndef SYS_close_range
#define SYS_close_range 436
#endif
#ifndef SYS_process_madvise
#define SYS_process_madvise 440
#endif

#ifndef MADV_COLD
#define MADV_COLD 20
#define MADV_PAGEOUT 21
#endif
#ifndef MADV_POPULATE_READ
#define MADV_POPULATE_READ 22
#define MADV_POPULATE_WRITE 23
#endif
#ifndef MADV_DONTNEED_LOCKED
#define MADV_DONTNEED_LOCKED 24
#endif
#ifndef MREMAP_DONTUNMAP
#define MREMAP_DONTUNMAP 4
#endif

// These have names of our own, because a kernel header that defines them may be included later.
namespace pinwatch::linux_abi {

inline constexpr unsigned kCloseRangeUnshare = 2;
inline constexpr int kSealFutureWrite = 0x10;

// These are old, but <linux/futex.h> cannot be included beside a liburing that was built with older
// kernel headers, as conda-forge's is: both define struct futex_waitv.
inline constexpr int kFutexWake = 1;
inline constexpr int kFutexRequeue = 3;
inline constexpr int kFutexWaitBitset = 9;
inline constexpr int kFutexPrivate = 128;
inline constexpr uint32_t kFutexAnyBit = UINT32_MAX;

inline constexpr int kUffdUserModeOnly = 1;
inline constexpr uint32_t kUffdNewDescriptor = _IO(0xAA, 0);  // of /dev/userfaultfd
inline constexpr uint64_t kUffdFeatureAsyncWriteProtect = 1 << 15;
struct UffdWriteProtect {
  uint64_t start, length, mode;
};
inline constexpr uint32_t kUffdWriteProtect = _IOWR(0xAA, 6, UffdWriteProtect);

inline constexpr unsigned kUringRegisterBuffers = 0;
inline constexpr unsigned kUringUnregisterBuffers = 1;
inline constexpr unsigned kUringRegisterTable = 15;  // IORING_REGISTER_BUFFERS2
inline constexpr unsigned kUringUpdateTable = 16;    // IORING_REGISTER_BUFFERS_UPDATE
struct UringTable {
  uint32_t count, flags;
  uint64_t reserved, buffers, tags;
};
struct UringUpdate {
  uint32_t first, reserved;
  uint64_t buffers, tags;
  uint32_t count, reserved_too;
};
inline constexpr unsigned kUringCloneBuffers = 30;
inline constexpr uint32_t kUringCloneReplaces = 2;  // IORING_REGISTER_DST_REPLACE
struct UringClone {
  uint32_t source, flags, source_index, target_index, count;
  uint32_t reserved[3];  // NOLINT(modernize-avoid-c-arrays)
};
struct UringParameters {
  uint64_t words[15];  // NOLINT(modernize-avoid-c-arrays)
};

}  // namespace pinwatch::linux_abi
