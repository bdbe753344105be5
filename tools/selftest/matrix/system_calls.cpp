// Each system call that takes pages away, on each kind of memory, by each route.
#include <fcntl.h>
#include <malloc.h>
#include <sys/shm.h>
#include <sys/uio.h>
#include <unistd.h>

#include <future>

#include "base/linux/kernel_trials.h"
#include "tools/selftest/matrix/scene.h"

// glibc has it from 2.36. A program for an older one uses syscall().
// NOLINTNEXTLINE(readability-redundant-declaration)
extern "C" [[gnu::weak]] ssize_t process_madvise(int, const iovec*, size_t, int, unsigned) noexcept;

namespace pinwatch::selftest {
namespace {

enum class Route { kFunction, kSyscall, kRaw };

template <class Function, class... Arguments>
long call(Route route, Function* function, long number, Arguments... arguments) {
  long result = 0;
  if (route == Route::kFunction) result = sys::word(function(arguments...));
  if (route == Route::kSyscall) result = syscall(number, sys::word(arguments)...);
  if (route == Route::kRaw && (result = sys::call(number, arguments...)) < 0) {
    errno = static_cast<int>(-result);
  }
  must(result >= 0, "the unmapping call");
  return result;
}

// A cell has a process to itself, so nothing here is cleaned up.
struct Memory {
  char* buffer;
  int file = -1;
};

enum Trait : unsigned {
  kPrivate = 1,
  kShared = 2,
  kFile = 4,
  kSegment = 8,
  kHeap = 16,
  kAny = ~kHeap
};

struct Kind {
  const char* name;
  unsigned traits;
  Memory (*make)();
};

char* lasting_pages(size_t bytes, int flags = kAnonymous, int file = -1) {
  // NOLINTNEXTLINE(clang-analyzer-cplusplus.NewDeleteLeaks)
  return (new Pages(bytes / kPage, flags, file))->at();
}

// In the middle of a larger mapping, and so not at the start of its file.
Memory part_of_mapping(int flags, int file = -1) {
  const size_t bytes = 4 * kBufferBytes;
  must(file < 0 || ftruncate(file, static_cast<off_t>(bytes)) == 0, "ftruncate");
  return {lasting_pages(bytes, flags, file) + kBufferBytes, file};
}

Memory temporary_file(const char* folder, int flags) {
  const int file = open(folder, O_TMPFILE | O_RDWR, 0600);
  if (file < 0) throw CannotRun(std::string("no temporary file in ") + folder);
  return part_of_mapping(flags, file);
}

template <class Attach>
void with_new_segment(Attach attach) {
  const int segment = shmget(IPC_PRIVATE, kBufferBytes, 0600);
  must(segment >= 0, "shmget");
  attach(segment);
  shmctl(segment, IPC_RMID, nullptr);
}

Memory system_v() {
  char* buffer = lasting_pages(kBufferBytes);
  with_new_segment(
      [&](int segment) { must(shmat(segment, buffer, SHM_REMAP) == buffer, "shmat"); });
  return {buffer};
}

Memory huge_page() {
  // With larger base pages, the kernel would clear up to 512 MiB for each cell.
  const size_t bytes = std::min(kPage / sizeof(uint64_t) * kPage, 32 * kMiB);
  char* area = lasting_pages(3 * bytes);
  char* huge = pointer_to<char>(round_up(address_of(area), bytes));
  if (madvise(huge, bytes, MADV_HUGEPAGE) != 0) throw CannotRun("no transparent huge pages");
  *huge = 1;
  return {huge + kBufferBytes};
}

Memory other_threads_stack() {
  std::promise<char*> buffer;
  std::future<char*> ready = buffer.get_future();
  std::thread([given = std::move(buffer)]() mutable {
    std::array<char, 3 * kBufferBytes> local{};
    given.set_value(pointer_to<char>(round_up(address_of(local.data()), kBufferBytes)));
    while (true) pause();
  }).detach();
  return {ready.get()};
}

// The allocator gets room first, so that the break stays where the cell puts it.
Memory top_of_heap() {
  mallopt(M_TRIM_THRESHOLD, 64 * kMiB);
  mallopt(M_MMAP_THRESHOLD, 16 * kMiB);
  std::free(std::malloc(8 * kMiB));
  const uintptr_t start = round_up(address_of(sbrk(0)), kPage);
  must(brk(pointer_to(start + kBufferBytes)) == 0, "brk");
  return {pointer_to<char>(start)};
}

const std::vector<Kind> kKinds{
    {"anonymous", kPrivate, [] { return part_of_mapping(kAnonymous); }},
    {"shared", kShared, [] { return part_of_mapping(MAP_SHARED | MAP_ANONYMOUS); }},
    {"memfd", kShared | kFile, [] { return part_of_mapping(MAP_SHARED, memfd_create("cell", 0)); }},
    {"shared_file", kShared | kFile, [] { return temporary_file("/dev/shm", MAP_SHARED); }},
    {"private_file", kPrivate | kFile, [] { return temporary_file(".", MAP_PRIVATE); }},
    {"system_v", kShared | kSegment, system_v},
    {"stack", kPrivate, other_threads_stack},
    {"huge_page", kPrivate, huge_page},
    {"heap", kHeap, top_of_heap},
};

struct Loss {
  const char* name;
  unsigned needs_any;  // of the memory's traits
  unsigned needs_all;
  bool kernel_silent;
  void (*lose)(Route, Memory);
  unsigned keeps_pages_of = 0;
};

char* elsewhere() { return lasting_pages(2 * kBufferBytes); }

void advise(Route route, Memory memory, int advice) {
  // An empty range shows whether the kernel knows the advice.
  if (sys::call(SYS_madvise, memory.buffer, 0, advice) != 0) throw CannotRun("unknown advice");
  call(route, madvise, SYS_madvise, memory.buffer, kBufferBytes, advice);
}

void grow_file(Memory memory) { must(ftruncate(memory.file, 4 * kBufferBytes) == 0, "ftruncate"); }

const std::vector<Loss> kLosses{
    {"munmap", kAny, 0, false,
     [](Route route, Memory memory) {
       call(route, munmap, SYS_munmap, memory.buffer, kBufferBytes);
       map_again(memory.buffer, kBufferBytes);
     }},
    {"munmap_one_page", kAny, 0, false,
     [](Route route, Memory memory) {
       call(route, munmap, SYS_munmap, memory.buffer + kBufferBytes - kPage, size_t{1});
       map_again(memory.buffer + kBufferBytes - kPage, kPage);
     }},
    {"mmap_fixed", kAny, 0, false,
     [](Route route, Memory memory) {
       call(route, mmap, SYS_mmap, memory.buffer, kBufferBytes, kReadWrite, kAnonymous | MAP_FIXED,
            -1, 0);
     }},
    {"mremap_away", kAny, 0, false,
     [](Route route, Memory memory) {
       call(route, mremap, SYS_mremap, memory.buffer, kBufferBytes, kBufferBytes,
            MREMAP_MAYMOVE | MREMAP_FIXED, elsewhere());
       map_again(memory.buffer, kBufferBytes);
     }},
    {"mremap_onto", kAny, 0, false,
     [](Route route, Memory memory) {
       call(route, mremap, SYS_mremap, elsewhere(), kBufferBytes, kBufferBytes,
            MREMAP_MAYMOVE | MREMAP_FIXED, memory.buffer);
     }},
    {"mremap_shrink", kAny, 0, false,
     [](Route route, Memory memory) {
       call(route, mremap, SYS_mremap, memory.buffer, kBufferBytes, kPage, 0);
       map_again(memory.buffer + kPage, kBufferBytes - kPage);
     }},
    {"mremap_dontunmap", kPrivate, 0, false,
     [](Route route, Memory memory) {
       if (memory.file >= 0 && !sys::kernel_is_at_least(5, 13)) {
         throw CannotRun("needs Linux 5.13");
       }
       call(route, mremap, SYS_mremap, memory.buffer, kBufferBytes, kBufferBytes,
            MREMAP_MAYMOVE | MREMAP_DONTUNMAP, nullptr);
     }},
    {"madv_dontneed", kAny, 0, false,
     [](Route route, Memory memory) { advise(route, memory, MADV_DONTNEED); }, kShared},
    {"madv_dontneed_locked", kPrivate, 0, false,
     [](Route route, Memory memory) { advise(route, memory, MADV_DONTNEED_LOCKED); }},
    {"madv_free", kPrivate, 0, false,
     [](Route route, Memory memory) {
       advise(route, memory, MADV_FREE);
       advise(route, memory, MADV_PAGEOUT);
     },
     kAny},
    {"madv_remove", kShared, 0, false,
     [](Route route, Memory memory) { advise(route, memory, MADV_REMOVE); }},
    {"madv_remove_by_an_alias", kShared, 0, true,
     [](Route route, Memory memory) {
       advise(route, {static_cast<char*>(mremap(memory.buffer, 0, kBufferBytes, MREMAP_MAYMOVE))},
              MADV_REMOVE);
     }},
    {"madv_guard", kPrivate, 0, true,
     [](Route route, Memory memory) {
       advise(route, memory, 102);  // MADV_GUARD_INSTALL
       advise(route, memory, 103);
     }},
    {"process_madvise", kPrivate, 0, false,
     [](Route route, Memory memory) {
       const int self = sys::status(SYS_pidfd_open, getpid(), 0);
       const iovec trial{elsewhere(), kPage};
       if (sys::call(SYS_process_madvise, self, &trial, 1, MADV_DONTNEED, 0) < 0) {
         throw CannotRun("needs Linux 6.13");
       }
       const std::array ranges{trial, iovec{memory.buffer, kBufferBytes}};
       if (route == Route::kFunction && &process_madvise == nullptr) route = Route::kSyscall;
       call(route, process_madvise, SYS_process_madvise, self, ranges.data(), ranges.size(),
            MADV_DONTNEED, 0U);
     }},
    {"shmat_remap", kAny, 0, true,
     [](Route route, Memory memory) {
       with_new_segment(
           [&](int segment) { call(route, shmat, SYS_shmat, segment, memory.buffer, SHM_REMAP); });
     }},
    {"shmdt", kSegment, 0, true,
     [](Route route, Memory memory) {
       call(route, shmdt, SYS_shmdt, memory.buffer);
       map_again(memory.buffer, kBufferBytes);
     }},
    {"remap_file_pages", kShared, 0, true,
     [](Route route, Memory memory) {
       call(route, remap_file_pages, SYS_remap_file_pages, memory.buffer, kPage, 0, size_t{1}, 0);
     }},
    {"ftruncate", kFile, 0, true,
     [](Route route, Memory memory) {
       call(route, ftruncate, SYS_ftruncate, memory.file,
            static_cast<off_t>(2 * kBufferBytes - kPage));
       grow_file(memory);
     }},
    {"truncate", kFile, 0, true,
     [](Route route, Memory memory) {
       call(route, truncate, SYS_truncate, ("/proc/self/fd/" + std::to_string(memory.file)).c_str(),
            0);
       grow_file(memory);
     }},
    {"punch_hole", kFile, kShared, true,
     [](Route route, Memory memory) {
       call(route, fallocate, SYS_fallocate, memory.file,
            FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(kBufferBytes + kPage),
            static_cast<off_t>(kPage));
     }},
    {"mprotect", kAny, 0, true,
     [](Route route, Memory memory) {
       for (const int protection : {PROT_READ, kReadWrite}) {
         call(route, mprotect, SYS_mprotect, memory.buffer, kBufferBytes, protection);
       }
     },
     kernel_trials::mprotect_keeps_pinned_pages() ? unsigned{kAny} : unsigned{kShared}},
    {"fork", kAny, 0, true,
     [](Route /*route*/, Memory /*memory*/) {
       const pid_t parent = getpid();
       if (fork() != 0) return;
       while (getppid() == parent) sys::sleep_for(10 * sys::kMillisecond);
       _exit(0);
     },
     kAny},
    {"brk", kHeap, 0, false,
     [](Route route, Memory memory) {
       must(sbrk(0) == memory.buffer + kBufferBytes, "keeping the break");
       for (char* end : {memory.buffer, memory.buffer + kBufferBytes}) {
         call(route, brk, SYS_brk, end);
       }
     }},
    {"sbrk", kHeap, 0, false,
     [](Route /*route*/, Memory memory) {
       must(sbrk(-static_cast<intptr_t>(kBufferBytes)) == memory.buffer + kBufferBytes, "sbrk");
       sbrk(kBufferBytes);
     }},
};

// sbrk and fork are no system calls of their own, and MADV_FREE takes no file.
bool exists(const Kind& kind, const Loss& loss, Route route) {
  const std::string_view name = loss.name;
  return (kind.traits & loss.needs_any) != 0 && (kind.traits & loss.needs_all) == loss.needs_all &&
         (route == Route::kFunction || (name != "sbrk" && name != "fork")) &&
         (name != "madv_free" || (kind.traits & kFile) == 0);
}

// Each loss on its first kind of memory, by the function and raw, and munmap on each kind.
bool is_sample(const Kind& kind, const Loss& loss, Route route) {
  const auto first =
      std::ranges::find_if(kKinds, [&](const Kind& each) { return exists(each, loss, route); });
  return &kind == &*first ? route != Route::kSyscall
                          : &loss == kLosses.data() && route == Route::kFunction;
}

Cell cell_of(const Kind& kind, const Loss& loss, Route route) {
  constexpr std::array kRoutes{"function", "syscall", "raw"};
  const std::string name = loss.name;
  return {
      .name = name + '/' + kRoutes.at(static_cast<size_t>(route)) + '/' + kind.name,
      .play =
          [&kind, &loss, route](const Scene& scene) {
            const Memory memory = kind.make();
            scene.use(memory.buffer);
            loss.lose(route, memory);
            scene.use_again(memory.buffer);
          },
      .raw = route == Route::kRaw,
      .kernel_silent = loss.kernel_silent,
      .has_file = (kind.traits & (kFile | kSegment)) != 0,
      .loses_pages = (kind.traits & loss.keeps_pages_of) == 0,
      .maps_again = name.starts_with("munmap") || name == "mremap_away" || name == "mremap_shrink",
      .others_can_discard = (kind.traits & (kShared | kFile | kSegment)) != 0,
      .is_sample = is_sample(kind, loss, route)};
}

}  // namespace

void add_system_call_cells(std::vector<Cell>& cells) {
  for (const Kind& kind : kKinds) {
    for (const Loss& loss : kLosses) {
      for (const Route route : {Route::kFunction, Route::kSyscall, Route::kRaw}) {
        if (exists(kind, loss, route)) cells.push_back(cell_of(kind, loss, route));
      }
    }
  }
}

}  // namespace pinwatch::selftest
