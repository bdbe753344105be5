// What each system call does to pages. A result is the kernel's, so a negative one is a failure.
#include <fcntl.h>
#include <linux/ioctl.h>
#include <linux/userfaultfd.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/stat.h>

#include <optional>

#include "base/containers/arena.h"
#include "base/linux/descriptor.h"
#include "base/linux/huge_pages.h"
#include "hooks/extensions.h"
#include "hooks/glibc.h"
#include "hooks/remap_in_pieces.h"
#include "notifier/hooked_call.h"
#include "notifier/mapping_info.h"
#include "notifier/userfaultfd/joining.h"
#include "runtime/worker.h"

namespace pinwatch::hooks {
namespace {

using notifier::FileId;
using notifier::HookedCall;

// Returns an empty range if the kernel will refuse these arguments.
Range whole_pages(uintptr_t address, size_t length) {
  const Range pages = Range::clamped(untagged(address), length).pages();
  return address % page_size() == 0 && pages.end <= UINTPTR_MAX / 2 ? pages : Range{};
}

void before_release(Range pages, uint32_t cause) {
  if (extensions.before_release != nullptr) extensions.before_release(pages, cause);
}

long changing_memory(const char* name, Range pages, uint32_t cause, Call call,
                     bool certain = true) {
  if (certain) before_release(pages, cause);
  HookedCall hooked(pages, name);
  hooked.expect(pages, cause);
  const long result = call();
  if (result >= 0) hooked.confirm(pages, cause, certain);
  return result;
}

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
  const long result = sys::read_safely(range, address_of(theirs));
  if (result == -EFAULT) return std::nullopt;
  if (result < 0) range = *theirs;
  return whole_pages(address_of(range.iov_base), range.iov_len);
}

Range cut_off_by(off_t length) {
  return length < 0 ? Range{}
                    : Range{round_up(static_cast<uintptr_t>(length), page_size()), UINTPTR_MAX};
}

// With an empty path, the file is that of the descriptor.
long changing_file(int descriptor, const char* path, Range offsets, Call call) {
  HookedCall hooked(offsets.empty() ? Range{} : notifier::InFlightUnmaps::kFiles);
  if (offsets.empty() || !HookedCall::files_are_watched()) return call();
  if (struct stat file{}; sys::call(SYS_newfstatat, descriptor, path, &file, AT_EMPTY_PATH) == 0) {
    hooked.expect_in_file(static_cast<FileId>(file.st_ino), offsets);
  }
  return call();
}

long on_munmap(uintptr_t address, size_t length, Call call) {
  const Range pages = whole_pages(address, length);
  HookedCall hooked(pages, "munmap");
  hooked.expect(pages, PINWATCH_UNMAPPED);
  if (extensions.before_unmap != nullptr) extensions.before_unmap(pages);
  const long result = call();
  if (result >= 0) hooked.confirm(pages, PINWATCH_UNMAPPED);
  return result;
}

long on_mmap(uintptr_t address, size_t length, int protection, int flags, SystemCall hooked) {
  const bool is_private_data = (flags & (MAP_TYPE | MAP_HUGETLB | MAP_GROWSDOWN)) == MAP_PRIVATE &&
                               (protection & PROT_WRITE) != 0;
  const bool may_merge = is_private_data && (flags & MAP_ANONYMOUS) != 0;
  if ((flags & MAP_HUGETLB) != 0) {
    const int shift = (flags >> MAP_HUGE_SHIFT) & MAP_HUGE_MASK;
    length = round_up(length, shift != 0 ? size_t{1} << shift : default_huge_page_size());
  }
  // Such pages can no longer join a mapping once they are faulted in, so that comes last.
  const bool populates = is_private_data && notifier::joins_mappings() &&
                         (flags & (MAP_POPULATE | MAP_NONBLOCK)) == MAP_POPULATE;
  if (populates) hooked.arguments[3] &= ~MAP_POPULATE;
  if (address == 0 && worker::is_this_thread()) {
    // glibc would reserve 64 MiB for the worker's heap, and can do without until a backend
    // allocates.
    if (protection == PROT_NONE && worker::is_starting()) return -ENOMEM;
    hooked.arguments[0] = sys::word(next_hint(length));
  }
  const auto call = [&] { return forward(hooked); };
  const Range replaced = whole_pages(address, length);
  const auto replace = [&] {
    const long result = call();
    // The unmap is still in flight here, so the worker cannot unregister the old mapping on one
    // side of the new pages and leave it registered on the other.
    if (result >= 0 && may_merge) notifier::join_new_mapping(replaced);
    return result;
  };
  const bool replaces = (flags & (MAP_FIXED | MAP_FIXED_NOREPLACE)) == MAP_FIXED;
  const long result =
      replaces ? changing_memory("mmap", replaced, PINWATCH_REPLACED, replace) : call();
  if (result < 0) return result;
  const Range pages = whole_pages(static_cast<uintptr_t>(result), length);
  if (!replaces) notifier::note_new_pages(pages);
  if (!replaces && may_merge) notifier::join_new_mapping(pages);
  if (!may_merge && protection != PROT_NONE && pages.start == address) {
    notifier::join_changed_pages(pages, false);
  }
  // The kernel has populated locked pages already, unless they are to be locked on fault.
  if (populates && !is_locked(pages)) {
    sys::call(SYS_madvise, pages.start, pages.size(), MADV_POPULATE_WRITE);
  }
  return result;
}

// For mprotect, mlock and munlock.
long on_flag_change(uintptr_t address, size_t length, Call call, bool may_be_anonymous = true) {
  const Range pages = Range::clamped(address, length).pages();
  const long result = call();
  if (result >= 0) notifier::join_changed_pages(pages, may_be_anonymous);
  return result;
}

long on_mprotect(uintptr_t address, size_t length, int protection, Call call) {
  const Range pages = whole_pages(address, length);
  if ((protection & PROT_WRITE) != 0) notifier::prepare_writable_pages(pages);
  // Data is often read-only for a moment only. A piece that is registered meanwhile may stay apart.
  const long result = on_flag_change(address, length, call, (protection & PROT_WRITE) != 0);
  if (result >= 0) note_protection_of(pages, protection);
  // A call that fails may have changed some of the pages.
  notifier::note_protection_change(pages, result >= 0 && (protection & PROT_WRITE) == 0);
  return result;
}

long on_mremap(uintptr_t address, size_t old_length, size_t new_length, int flags, uintptr_t target,
               Call call) {
  const Range old_pages = whole_pages(address, old_length);
  const Range new_pages = whole_pages(address, new_length);
  if ((flags & (MREMAP_FIXED | MREMAP_DONTUNMAP)) == 0 && new_pages.size() <= old_pages.size()) {
    return changing_memory("mremap", new_pages.empty() ? Range{} : old_pages.after(new_pages),
                           PINWATCH_UNMAPPED, call);
  }
  if ((flags & MREMAP_MAYMOVE) != 0) before_release(old_pages, PINWATCH_MOVED);
  const auto move = [&] {
    HookedCall hooked(old_pages, "mremap");
    hooked.expect(old_pages, PINWATCH_MOVED);
    // Our userfaultfd may have split the pages. A move to a fixed address would then fail halfway.
    const bool may_be_split = notifier::may_have_split_mappings();
    const bool must_not_try = may_be_split && (flags & MREMAP_FIXED) != 0 &&
                              !notifier::mappings_of(whole_pages(address, 1)).contains(old_pages);
    long result = must_not_try ? -EFAULT : call();
    if (result == -EFAULT && may_be_split) {
      hooked.unregister_scope();
      result = remap_in_pieces(old_pages, new_pages.size(), flags, target, call);
    }
    if (result == sys::word(address)) hooked.note_resized(new_pages);
    if (result < 0 || result == sys::word(address)) return result;
    if ((flags & MREMAP_DONTUNMAP) != 0) hooked.resume_kernel_events();
    hooked.confirm(old_pages, PINWATCH_MOVED);
    return result;
  };
  const long result =
      (flags & MREMAP_FIXED) == 0
          ? move()
          : changing_memory("mremap", whole_pages(target, new_length), PINWATCH_REPLACED, move);
  if (result < 0) return result;
  const Range now = whole_pages(static_cast<uintptr_t>(result), new_length);
  notifier::note_new_pages(now.start == old_pages.start ? now.after(old_pages) : now);
  return result;
}

long on_madvise(uintptr_t address, size_t length, int advice, Call call) {
  if (keeps_pages(advice)) return on_flag_change(address, length, call);
  const Range pages = whole_pages(address, length);
  const auto drop = [&] {
    if (advice != MADV_REMOVE) return discard(pages, call);
    HookedCall files(notifier::InFlightUnmaps::kFiles);
    expect_punch(files, pages);
    return call();
  };
  return changing_memory("madvise", pages, PINWATCH_DISCARDED, drop, drops_pages_at_once(advice));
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
  HookedCall hooked(scope, "process_madvise");
  HookedCall files(advice == MADV_REMOVE ? notifier::InFlightUnmaps::kFiles : Range{});
  for_each_range([&](Range pages) {
    if (drops_pages_at_once(advice)) before_release(pages, PINWATCH_DISCARDED);
    hooked.expect(pages, PINWATCH_DISCARDED);
    if (advice == MADV_REMOVE) expect_punch(files, pages);
  });
  const long result = discard(scope, call);
  if (result < 0) return result;
  // The call may have stopped early, and the array itself may be among what it dropped.
  for_each_range([&](Range pages) { hooked.confirm(pages, PINWATCH_DISCARDED, false); });
  return result;
}

// The kernel returns the break, whether it has moved that or not.
long on_brk(uintptr_t wanted, Call call) {
  if (wanted == 0) return call();
  const auto end_of = [](long heap) { return round_up(static_cast<uintptr_t>(heap), page_size()); };
  const uintptr_t old_end = end_of(sys::call(SYS_brk, 0));
  long result = 0;
  changing_memory("brk", {round_up(wanted, page_size()), old_end}, PINWATCH_UNMAPPED, [&] {
    result = call();
    return result == sys::word(wanted) ? 0L : -ENOMEM;
  });
  if (const Range added{old_end, end_of(result)}; !added.empty()) {
    notifier::note_new_pages(added);
    notifier::join_new_mapping(added);
  }
  return result;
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
    return changing_memory("shmat", pages_at(address), PINWATCH_REPLACED, call);
  }
  const long result = call();
  if (result >= 0) notifier::note_new_pages(pages_at(static_cast<uintptr_t>(result)));
  return result;
}

long on_shmdt(uintptr_t address, Call call) {
  // Finding the segment's end takes a walk of the mappings, and each watch on one counts as a
  // file's.
  if (!HookedCall::files_are_watched() && !trace::active()) {
    const HookedCall hooked(whole_pages(address, 1).hull(notifier::InFlightUnmaps::kFiles));
    if (!HookedCall::files_are_watched()) return call();
  }
  const auto attached = notifier::Attachment::at(address);
  return changing_memory("shmdt", attached.range, PINWATCH_UNMAPPED, call, attached.exact);
}

long on_remap_file_pages(uintptr_t address, size_t length, Call call) {
  return changing_memory(
      "remap_file_pages",
      whole_pages(round_down(address, page_size()), round_down(length, page_size())),
      PINWATCH_REPLACED, call);
}

// A mapping can have one userfaultfd, and the program's own comes first.
long on_ioctl(unsigned long request, const void* argument, Call call) {
  if (static_cast<uint32_t>(request) != static_cast<uint32_t>(UFFDIO_REGISTER)) return call();
  const long result = call();
  if (result != -EBUSY) return result;
  const uffdio_range wanted = static_cast<const uffdio_register*>(argument)->range;
  HookedCall hooked(whole_pages(wanted.start, wanted.len));
  // A miss in another thread may register the mapping again at once.
  for (int attempt = 0; attempt < 8 && hooked.unregister_scope(); ++attempt) {
    if (const long again = call(); again != -EBUSY) return again;
  }
  return result;
}

long on_setns(Call call) {
  const long result = call();
  if (result != -EINVAL && result != -EUSERS) return result;
  const notifier::SingleThread alone;
  return call();
}

// Our threads would keep the old descriptor table, and so hold open what the program closes.
long on_unshare(int flags, Call call) {
  const long result = on_setns(call);
  if (result >= 0 && (flags & CLONE_FILES) != 0) const notifier::SingleThread renewed;
  return result;
}

// Capabilities belong to one thread. glibc aborts if a later setgid succeeds in the caller and
// fails in one of ours.
long on_capset(Call call) {
  const long result = call();
  if (result >= 0) const notifier::SingleThread renewed;
  return result;
}

long on_fallocate(int descriptor, int mode, off_t offset, off_t length, Call call) {
  const int effects = mode & ~(FALLOC_FL_KEEP_SIZE | FALLOC_FL_UNSHARE_RANGE);
  // The other modes of fallocate move all the data after the offset.
  const bool bounded = (effects & ~(FALLOC_FL_PUNCH_HOLE | FALLOC_FL_ZERO_RANGE)) == 0;
  const Range offsets = Range::clamped(static_cast<uintptr_t>(offset),
                                       bounded ? static_cast<size_t>(length) : SIZE_MAX);
  const bool is_harmless = effects == 0 || offset < 0 || length <= 0;
  return changing_file(descriptor, "", is_harmless ? Range{} : offsets.pages(), call);
}

}  // namespace

constinit Extensions extensions;

long handle(const SystemCall& hooked) {
  if (is_test_call(hooked)) return 0;  // a wrapper may take a failure for a bug
  const auto call = [&] { return forward(hooked); };
  const auto word = [&](size_t index) { return static_cast<uintptr_t>(hooked.arguments[index]); };
  const auto integer = [&](size_t index) { return static_cast<int>(hooked.arguments[index]); };
  switch (hooked.number) {
    case SYS_mmap: {
      const long result = on_mmap(word(0), word(1), integer(2), integer(3), hooked);
      if (result >= 0 && (integer(3) & (MAP_FIXED | MAP_ANONYMOUS)) == MAP_FIXED) {
        note_mapped_file(hooked, static_cast<uintptr_t>(result));
      }
      return result;
    }
    case SYS_mprotect:
    case SYS_pkey_mprotect:
      return on_mprotect(word(0), word(1), integer(2), call);
    case SYS_munmap:
      return on_munmap(word(0), word(1), call);
    case SYS_mremap:
      return on_mremap(word(0), word(1), word(2), integer(3), word(4), call);
    case SYS_madvise:
      return on_madvise(word(0), word(1), integer(2), call);
    case SYS_process_madvise:
      return on_process_madvise(pointer_to<iovec>(word(1)), word(2), integer(3), call);
    case SYS_brk:
      return on_brk(word(0), call);
    case SYS_shmat:
      return on_shmat(integer(0), word(1), integer(2), call);
    case SYS_shmdt:
      return on_shmdt(word(0), call);
    case SYS_remap_file_pages:
      return on_remap_file_pages(word(0), word(1), call);
    case SYS_truncate:
      return changing_file(AT_FDCWD, pointer_to<char>(word(0)), cut_off_by(hooked.arguments[1]),
                           call);
    case SYS_ftruncate:
      return changing_file(integer(0), "", cut_off_by(hooked.arguments[1]), call);
    case SYS_fallocate:
      return on_fallocate(integer(0), integer(1), hooked.arguments[2], hooked.arguments[3], call);
    case SYS_ioctl: {
      const auto control = [&] { return on_ioctl(word(1), pointer_to(word(2)), call); };
      return extensions.ioctl != nullptr ? extensions.ioctl(hooked, control) : control();
    }
    case SYS_mlock:
    case SYS_mlock2:
    case SYS_munlock:
      return on_flag_change(word(0), word(1), call);
    case SYS_unshare:
      return on_unshare(integer(0), call);
    case SYS_setns:
      return on_setns(call);
    case SYS_capset:
      return on_capset(call);
    case SYS_io_uring_register:
      if (extensions.io_uring_register == nullptr) return call();
      return extensions.io_uring_register(hooked, call);
    default:
      return call();
  }
}

}  // namespace pinwatch::hooks
