#include "hooks/calls.h"

#include <fcntl.h>
#include <linux/ioctl.h>
#include <linux/userfaultfd.h>
#include <sched.h>
#include <sys/shm.h>
#include <sys/stat.h>

#include <optional>

#include "base/descriptor.h"
#include "base/huge_pages.h"
#include "notifier/hooked_call.h"
#include "notifier/mapping_info.h"

namespace pinwatch::hooks {
namespace {

using notifier::FileId;
using notifier::HookedCall;

bool keeps_pages(int advice) {
  constexpr int kCollapse = 25;
  constexpr int kGuardRemove = 103;
  constexpr std::array kOnlyFlags{
      MADV_NORMAL,        MADV_RANDOM,         MADV_SEQUENTIAL, MADV_WILLNEED,   MADV_DONTFORK,
      MADV_DOFORK,        MADV_DONTDUMP,       MADV_DODUMP,     MADV_WIPEONFORK, MADV_KEEPONFORK,
      MADV_POPULATE_READ, MADV_POPULATE_WRITE, kGuardRemove};
  // These let the kernel move or reclaim pages, which it does not do to pinned ones.
  constexpr std::array kSparePinnedPages{MADV_MERGEABLE,  MADV_UNMERGEABLE, MADV_HUGEPAGE,
                                         MADV_NOHUGEPAGE, MADV_COLD,        MADV_PAGEOUT,
                                         kCollapse};
  return std::ranges::count(kOnlyFlags, advice) + std::ranges::count(kSparePinnedPages, advice) !=
         0;
}

bool drops_pages_at_once(int advice) {
  return advice == MADV_DONTNEED || advice == MADV_DONTNEED_LOCKED || advice == MADV_REMOVE;
}

// MADV_REMOVE punches the file, so other mappings of it lose their pages too.
void expect_punch(HookedCall& files, Range pages) {
  if (pages.empty() || !HookedCall::files_are_watched()) return;
  const notifier::MappingInfo memory = notifier::MappingInfo::of(pages);
  const bool known = memory.all_mapped && !memory.unknown;
  files.expect_in_file(known ? memory.file : notifier::kAnyFile,
                       pages.rebased(pages.start, memory.file_offset));
}

// Returns nothing if the iovec is unreadable, in which case the kernel will fail too.
std::optional<Range> read_range(const iovec* theirs) {
  iovec range{};
  const iovec to{&range, sizeof(range)};
  const iovec from{const_cast<iovec*>(theirs), sizeof(range)};
  const long result = sys::call(SYS_process_vm_readv, sys::thread_id(), &to, 1, &from, 1, 0);
  if (result == -EFAULT) return std::nullopt;
  if (result < 0) range = *theirs;
  return whole_pages(address_of(range.iov_base), range.iov_len);
}

Range cut_off_by(off_t length) {
  return length < 0 ? Range{}
                    : Range{round_up(static_cast<uintptr_t>(length), page_size()), UINTPTR_MAX};
}

template <class Identify>
long changing_file(Range offsets, Identify identify, Call call) {
  HookedCall hooked(offsets.empty() ? Range{} : notifier::InFlightUnmaps::kFiles);
  if (!offsets.empty() && HookedCall::files_are_watched()) {
    if (const uint64_t inode = identify()) {
      hooked.expect_in_file(static_cast<FileId>(inode), offsets);
    }
  }
  return call();
}

uintptr_t current_break() { return static_cast<uintptr_t>(sys::call(SYS_brk, 0)); }

long lowering_break(uintptr_t from, uintptr_t to, Call call) {
  const Range pages =
      to == 0 ? Range{} : Range{round_up(to, page_size()), round_up(from, page_size())};
  before_release(pages, PINWATCH_UNMAPPED);
  HookedCall hooked(pages);
  hooked.expect(pages, PINWATCH_UNMAPPED);
  const long result = call();
  if (!pages.empty() && current_break() == to) hooked.confirm(pages, PINWATCH_UNMAPPED);
  return result;
}

}  // namespace

void after_remap(Range old_pages, Range new_pages) {
  notifier::note_new_pages(new_pages.start == old_pages.start ? new_pages.after(old_pages)
                                                              : new_pages);
  if (notifier::registered_mappings.may_touch(old_pages)) notifier::join_resized_mapping(new_pages);
}

long on_mmap(uintptr_t address, size_t length, int protection, int flags, Call call) {
  if ((flags & MAP_HUGETLB) != 0) {
    const int shift = (flags >> MAP_HUGE_SHIFT) & MAP_HUGE_MASK;
    length = round_up(length, shift != 0 ? size_t{1} << shift : default_huge_page_size());
  }
  if (!may_replace(flags)) {
    const long result = call();
    after_mmap(result, length, protection, flags);
    return result;
  }
  const Range pages = whole_pages(address, length);
  before_release(pages, PINWATCH_REPLACED);
  HookedCall hooked(pages);
  if (!pages.empty() && may_merge_with_registered(pages, protection, flags)) {
    notifier::prepare_new_mapping(pages);
  }
  hooked.expect(pages, PINWATCH_REPLACED);
  const long result = call();
  if (result != kFailed) hooked.confirm(pages, PINWATCH_REPLACED);
  // The unmap is still in flight here, so the worker cannot unregister the old mapping on one side
  // of the new pages and leave it registered on the other.
  after_mmap(result, length, protection, flags);
  return result;
}

long on_flag_change(uintptr_t address, size_t length, Call call) {
  const long result = call();
  const Range pages = Range::clamped(address, length).pages();
  if (result != kFailed && !pages.empty() && notifier::registered_mappings.may_touch(pages)) {
    notifier::join_changed_pages(pages);
  }
  return result;
}

long on_mprotect(uintptr_t address, size_t length, int protection, Call call) {
  const long result = on_flag_change(address, length, call);
  const Range pages = whole_pages(address, length);
  // A call that fails may have changed some of the pages.
  if (notifier::watched_pages.overlaps(pages)) {
    notifier::note_protection_change(pages, result != kFailed && (protection & PROT_WRITE) == 0);
  }
  return result;
}

long on_mremap(uintptr_t address, size_t old_length, size_t new_length, int flags, uintptr_t target,
               Call call) {
  const Range old_pages = whole_pages(address, old_length);
  const Range new_pages = whole_pages(address, new_length);
  if ((flags & (MREMAP_FIXED | MREMAP_DONTUNMAP)) == 0 && new_pages.size() <= old_pages.size()) {
    return changing_memory(new_pages.empty() ? Range{} : old_pages.after(new_pages),
                           PINWATCH_UNMAPPED, call);
  }
  if ((flags & MREMAP_MAYMOVE) != 0) before_release(old_pages, PINWATCH_MOVED);
  const auto move = [&] {
    HookedCall hooked(old_pages);
    const bool keeps_mapping = (flags & MREMAP_DONTUNMAP) != 0;
    hooked.prepare_remap((flags & MREMAP_FIXED) != 0);
    hooked.expect(old_pages, PINWATCH_MOVED);
    const long result = call();
    if (result == sys::word(address)) hooked.note_resized(new_pages);
    if (result == kFailed || result == sys::word(address)) return result;
    if (keeps_mapping) hooked.resume_kernel_events();
    hooked.confirm(old_pages, PINWATCH_MOVED);
    return result;
  };
  const long result = (flags & MREMAP_FIXED) == 0 ? move()
                                                  : changing_memory(whole_pages(target, new_length),
                                                                    PINWATCH_REPLACED, move);
  if (result != kFailed) {
    after_remap(old_pages, whole_pages(static_cast<uintptr_t>(result), new_length));
  }
  return result;
}

long on_madvise(uintptr_t address, size_t length, int advice, Call call, const void* caller) {
  if (keeps_pages(advice)) return on_flag_change(address, length, call);
  const Range pages = whole_pages(address, length);
  const auto discard = [&] {
    if (advice != MADV_REMOVE) return call();
    HookedCall files(notifier::InFlightUnmaps::kFiles);
    expect_punch(files, pages);
    return call();
  };
  return changing_memory(pages, PINWATCH_DISCARDED, discard, drops_pages_at_once(advice), caller);
}

// Advice that drops pages is allowed only for the caller's own process.
long on_process_madvise(const iovec* ranges, size_t count, int advice, Call call) {
  if (keeps_pages(advice) || count > UIO_MAXIOV) return call();
  const auto for_each_range = [&](auto visit) {
    for (size_t index = 0; index < count; ++index) {
      const std::optional<Range> pages = read_range(ranges + index);
      if (!pages) return;
      visit(*pages);
    }
  };
  Range scope;
  for_each_range([&](Range pages) { scope = scope.hull(pages); });
  HookedCall hooked(scope);
  HookedCall files(advice == MADV_REMOVE ? notifier::InFlightUnmaps::kFiles : Range{});
  for_each_range([&](Range pages) {
    if (drops_pages_at_once(advice)) before_release(pages, PINWATCH_DISCARDED);
    hooked.expect(pages, PINWATCH_DISCARDED);
    if (advice == MADV_REMOVE) expect_punch(files, pages);
  });
  const long result = call();
  if (result == kFailed) return result;
  // The call may have stopped early, and the array itself may be among what it dropped.
  for_each_range([&](Range pages) { hooked.confirm(pages, PINWATCH_DISCARDED, false); });
  return result;
}

long on_brk(uintptr_t new_break, Call call) {
  return lowering_break(current_break(), new_break, call);
}

long on_sbrk(intptr_t increment, Call call) {
  const uintptr_t from = increment < 0 ? current_break() : 0;
  const uintptr_t to = from + static_cast<uintptr_t>(increment);
  return lowering_break(from, to < from ? to : 0, call);
}

long on_shmat(int segment, uintptr_t address, int flags, Call call) {
  const auto pages_at = [&](uintptr_t start) {
    shmid_ds status{};
    // Attaching needs the same permission, so it fails too.
    if (sys::call(SYS_shmctl, segment, IPC_STAT, &status) != 0) status.shm_segsz = 0;
    return whole_pages(start, status.shm_segsz);
  };
  if ((flags & SHM_REMAP) != 0 && address != 0) {
    if ((flags & SHM_RND) != 0) address = round_down(address, page_size());
    return changing_memory(pages_at(address), PINWATCH_REPLACED, call);
  }
  const long result = call();
  if (result != kFailed) notifier::note_new_pages(pages_at(static_cast<uintptr_t>(result)));
  return result;
}

long on_shmdt(uintptr_t address, Call call) {
  const auto attached = notifier::Attachment::at(address);
  return changing_memory(attached.range, PINWATCH_UNMAPPED, call, attached.exact);
}

long on_remap_file_pages(uintptr_t address, size_t length, Call call) {
  return changing_memory(
      whole_pages(round_down(address, page_size()), round_down(length, page_size())),
      PINWATCH_REPLACED, call);
}

// A mapping can have one userfaultfd, and the program's own comes first.
long on_ioctl(unsigned long request, const void* argument, Call call) {
  if (static_cast<uint32_t>(request) != static_cast<uint32_t>(UFFDIO_REGISTER)) return call();
  const int previous_error = errno;
  const long result = call();
  if (result != kFailed || errno != EBUSY) return result;
  const uffdio_range wanted = static_cast<const uffdio_register*>(argument)->range;
  HookedCall hooked(whole_pages(wanted.start, wanted.len));
  // A miss in another thread may register the mapping again at once.
  for (int attempt = 0; attempt < 8 && hooked.leave_to_the_program(); ++attempt) {
    errno = previous_error;
    if (const long again = call(); again != kFailed || errno != EBUSY) return again;
  }
  return result;
}

long on_setns(Call call) {
  const int previous_error = errno;
  const long result = call();
  if (result != kFailed || (errno != EINVAL && errno != EUSERS)) return result;
  const notifier::SingleThread alone;
  if (!alone.made_a_difference()) return result;
  errno = previous_error;
  return call();
}

// Our threads would keep the old descriptor table, and so hold open what the program closes.
long on_unshare(int flags, Call call) {
  const long result = on_setns(call);
  if (result != kFailed && (flags & CLONE_FILES) != 0) notifier::renew_threads();
  return result;
}

// Capabilities belong to one thread. glibc aborts if a later setgid succeeds in the caller and
// fails in one of ours.
long on_capset(Call call) {
  const long result = call();
  if (result != kFailed) notifier::renew_threads();
  return result;
}

long on_truncate(const char* path, off_t length, Call call) {
  const auto identify = [&] {
    struct stat status {};
    return sys::call(SYS_newfstatat, AT_FDCWD, path, &status, 0) == 0 ? status.st_ino : 0;
  };
  return changing_file(cut_off_by(length), identify, call);
}

long on_ftruncate(int descriptor, off_t length, Call call) {
  return changing_file(
      cut_off_by(length), [&] { return inode_of(descriptor); }, call);
}

long on_fallocate(int descriptor, int mode, off_t offset, off_t length, Call call) {
  const int effects = mode & ~(FALLOC_FL_KEEP_SIZE | FALLOC_FL_UNSHARE_RANGE);
  // The other modes of fallocate move all the data after the offset.
  const bool bounded = (effects & ~(FALLOC_FL_PUNCH_HOLE | FALLOC_FL_ZERO_RANGE)) == 0;
  const Range offsets = Range::clamped(static_cast<uintptr_t>(offset),
                                       bounded ? static_cast<size_t>(length) : SIZE_MAX);
  return changing_file(
      effects == 0 || offset < 0 || length <= 0 ? Range{} : offsets.pages(),
      [&] { return inode_of(descriptor); }, call);
}

}  // namespace pinwatch::hooks
