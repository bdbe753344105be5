// A correct program of memory calls, threads, forks and verbs calls, drawn from a seed.
//
//   generated SEED STEPS [raw]
//
// Its threads also fork beside a thread that frees, and share memory with other processes. The
// last part of the program runs in an exit handler.
//
// It prints the result and errno of each call, whether the right bytes were sent, what a peer's
// reads, writes and atomics did, and the layout of its mappings. None of that depends on timing, so
// it must be the same under the preload. The last line has the number of kernel registrations. With
// "raw" it also makes raw system calls.
#include <fcntl.h>
#include <malloc.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <fstream>
#include <iostream>
#include <mutex>
#include <random>
#include <span>
#include <sstream>
#include <vector>

#include "base/linux/mappings.h"
#include "tests/generated/device.h"
#include "tests/support/memory.h"
#include "tests/support/peer.h"

namespace pinwatch::test {
namespace {

// Each buffer has two places far from all other mappings, and moves between them.
constexpr uintptr_t kFirstPlace = uintptr_t{0x2000} << 32;
constexpr size_t kPlaceBytes = 16 * kMiB;
constexpr size_t kMostPages = 96;
constexpr size_t kBuffers = 4;
constexpr size_t kThreads = 3;

// A child then lacks all that shares a page with a registered block, so the program has no buffers
// in the heap and runs one thread at a time. And libibverbs miscounts protected pages once it has
// failed to protect a hole.
const bool kForkProtection = std::getenv("RDMAV_FORK_SAFE") != nullptr;

constexpr unsigned kLocalWrite = IBV_ACCESS_LOCAL_WRITE;
constexpr unsigned kRemoteWrite = IBV_ACCESS_REMOTE_WRITE;
constexpr unsigned kRemoteRead = IBV_ACCESS_REMOTE_READ;
constexpr unsigned kRemoteAtomic = IBV_ACCESS_REMOTE_ATOMIC;

enum class Kind : uint8_t { kNone, kPrivate, kShared, kMemfd, kHeap };

struct Buffer {
  Range places;
  Kind kind = Kind::kNone;
  char* start = nullptr;
  size_t bytes = 0;
  int file = -1;
  bool in_pieces = false;  // more than one call of mmap made it
  std::vector<ibv_mr*> regions;

  [[nodiscard]] bool is_mapping() const { return kind != Kind::kNone && kind != Kind::kHeap; }
};

std::string layout_of(Range places) {
  std::ifstream maps("/proc/self/maps");
  std::ostringstream layout;
  for (std::string range, rights, rest; maps >> range >> rights && std::getline(maps, rest);) {
    if (places.overlaps(Range::clamped(std::stoull(range, nullptr, 16), 1))) {
      layout << ' ' << range << ' ' << rights;
    }
  }
  return layout.str();
}

// The kernel refuses an mremap of mappings that are alike but have not merged, which the preload
// may carry out. So that both runs go on alike, the program then does that itself, and says so.
constexpr const char* kRefused = " (refused)";
constexpr int kChildWasRefused = 2;

void* remap_each_mapping(Range pages, size_t growth, int flags, void* target) {
  if (flags == 0) {
    return mremap(pointer_to(pages.end - kPage), kPage, kPage + growth, 0) != MAP_FAILED
               ? pages.pointer()
               : MAP_FAILED;
  }
  for (Range rest = pages; !rest.empty();) {
    Mapping mapping;
    must(MappingReader().find(rest.start, mapping) == 0, "finding a mapping");
    const Range piece = rest.intersection(mapping.range);
    rest = rest.after(piece);
    must(mremap(piece.pointer(), piece.size(), piece.size() + (rest.empty() ? growth : 0), flags,
                piece.rebased(pages.start, address_of(target)).pointer()) != MAP_FAILED,
         "mremap");
  }
  return target;
}

std::mutex peer_is_busy;

// One thread's part of the program. It shares no buffer with another.
class Worker {
 public:
  Worker(uint64_t seed, size_t number, bool raw)
      : random_(seed * kThreads + number), raw_(raw), forks_(number == 0) {
    for (size_t index = 0; index < kBuffers; ++index) {
      buffers_[index].places = Range::clamped(
          kFirstPlace + (number * kBuffers + index) * 2 * kPlaceBytes, 2 * kPlaceBytes);
    }
  }

  void run(size_t steps) {
    for (size_t step = 0; step < steps; ++step) {
      Buffer& buffer = buffers_[below(kBuffers)];
      if (below(16) == 0) {
        std::thread([&] { act_on(buffer); }).join();
      } else {
        act_on(buffer);
      }
      log << layout_of(buffer.places) << '\n';
    }
    for (Buffer& buffer : buffers_) deregister_all(buffer);
  }

  // Small blocks take the place of buffers that were sent, and another thread frees them during the
  // fork. The child's malloc then walks their lists. No registration may be live, since the
  // edges of its pages would tear the child's heap with or without the preload.
  void fork_beside_frees() {
    constexpr size_t kBytes = 100000;
    std::vector<void*> blocks(4000);
    std::array<void*, 3> sent{};
    for (void*& block : sent) {
      block = std::memset(std::malloc(kBytes), 1, kBytes);
      ibv_mr* const region = ibv_reg_mr(device::domain(), block, kBytes, kLocalWrite);
      must(region != nullptr && ibv_dereg_mr(region) == 0, "ibv_reg_mr");
    }
    void* const above = std::malloc(kBytes);
    for (void* block : sent) std::free(block);
    for (void*& block : blocks) block = std::memset(std::malloc(64), 'A', 64);
    std::atomic<bool> has_begun{false};
    const std::jthread frees([&] {
      has_begun = true;
      for (void* block : blocks) std::free(block), spin_for(100);
    });
    while (!has_begun) sched_yield();
    in_child(fork(), [] { return std::malloc(kBytes) != nullptr ? 0 : 1; });
    std::free(above);
  }

  std::ostringstream log;

 private:
  size_t below(size_t limit) { return random_() % limit; }
  size_t some_pages() { return (1 + below(kMostPages)) * kPage; }

  Range pages_of(const Buffer& buffer) {
    const size_t first = below(buffer.bytes / kPage);
    return Range::clamped(address_of(buffer.start) + first * kPage,
                          (1 + below(buffer.bytes / kPage - first)) * kPage);
  }

  // A call that succeeds must leave errno alone.
  template <class Call>
  auto logged(const char* name, Call call) {
    errno = EDOM;
    const auto result = call();
    log << ' ' << name << " errno " << errno << ' ';
    return result;
  }

  long remap_after_refusal(void* start, size_t old_bytes, size_t new_bytes, int flags,
                           void* target) {
    const Range pages = Range::clamped(address_of(start), old_bytes);
    if (!MappingReader::are_alike(pages)) return -1;
    log << kRefused;
    errno = EDOM;
    return sys::word(remap_each_mapping(pages, new_bytes - old_bytes, flags, target));
  }

  // Through libc's function, through syscall(), or by the instruction. Only an mremap may not be
  // raw.
  template <bool MayBeRaw = true, class Function, class... Arguments>
  long call(const char* name, Function function, long number, Arguments... arguments) {
    const size_t route = below(raw_ && MayBeRaw ? 3 : 2);
    const long result = logged(name, [&] {
      if (route == 2) return sys::call(number, arguments...);
      const long given =
          route == 0 ? sys::word(function(arguments...)) : syscall(number, sys::word(arguments)...);
      if constexpr (!MayBeRaw) {
        if (given == -1 && errno == EFAULT) return remap_after_refusal(arguments...);
      }
      return given;
    });
    log << " by " << route << " gives " << std::hex << result << std::dec;
    return result;
  }

  // No hook can join what a raw mmap makes to its neighbour, so this one is never raw.
  void map_at(void* address, size_t bytes, int flags, int file = -1) {
    log << ' ' << logged("mmap", [&] { return mmap(address, bytes, kReadWrite, flags, file, 0); });
  }

  void fill(const Buffer& buffer) {
    std::memset(buffer.start, static_cast<int>(1 + below(255)), buffer.bytes);
  }

  void act_on(Buffer& buffer) {
    const size_t choice = below(22);
    if (buffer.kind == Kind::kNone) return make(buffer);
    if (choice < 10) return transfer(buffer);
    if (choice == 10) return make_mistakes(buffer);
    // A fork ends every idle region, so there are few.
    if (choice == 11) return forks_ && below(4) == 0 ? fork_and_look(buffer) : transfer(buffer);
    deregister_all(buffer);
    if (choice < 14) return destroy(buffer);
    if (choice >= 20) return discard_unseen(buffer);
    if (buffer.kind == Kind::kHeap) {
      buffer.bytes = 1 + below(some_pages());
      buffer.start = static_cast<char*>(std::realloc(buffer.start, buffer.bytes));
    } else if (choice < 17) {
      replace_pages(buffer);
    } else {
      resize_or_move(buffer);
    }
    fill(buffer);
  }

  void make(Buffer& buffer) {
    buffer.kind =
        std::array{Kind::kPrivate, Kind::kPrivate, Kind::kShared,
                   Kind::kMemfd,   Kind::kHeap,    Kind::kHeap}[below(kForkProtection ? 4 : 6)];
    buffer.bytes = some_pages();
    buffer.start = pointer_to<char>(buffer.places.start);
    if (buffer.kind == Kind::kHeap) {
      buffer.bytes = 1 + below(buffer.bytes);
      buffer.start = static_cast<char*>(std::malloc(buffer.bytes));
    } else if (buffer.kind == Kind::kMemfd) {
      buffer.file = memfd_create("generated", 0);
      must(ftruncate(buffer.file, kPlaceBytes) == 0, "ftruncate");
      map_at(buffer.start, buffer.bytes, MAP_SHARED | MAP_FIXED_NOREPLACE, buffer.file);
    } else {
      map_at(buffer.start, buffer.bytes,
             (buffer.kind == Kind::kShared ? MAP_SHARED : MAP_PRIVATE) | MAP_ANONYMOUS |
                 MAP_FIXED_NOREPLACE);
    }
    fill(buffer);
  }

  void destroy(Buffer& buffer) {
    if (buffer.kind == Kind::kHeap) {
      logged("free", [&] { return std::free(buffer.start), 0; });
      if (below(4) == 0) malloc_trim(0);
    } else {
      call("munmap", munmap, SYS_munmap, buffer.start, buffer.bytes);
    }
    if (buffer.file >= 0) close(std::exchange(buffer.file, -1));
    buffer.kind = Kind::kNone;
    buffer.in_pieces = false;
  }

  void replace_pages(Buffer& buffer) {
    const Range part = pages_of(buffer);
    const size_t way = below(4);
    if (way == 0) {
      call("mprotect", mprotect, SYS_mprotect, part.pointer(), part.size(), PROT_READ);
      call("mprotect", mprotect, SYS_mprotect, part.pointer(), part.size(), kReadWrite);
    } else if (buffer.kind == Kind::kMemfd) {
      log << logged("ftruncate", [&] {
        return ftruncate(buffer.file, 0) + ftruncate(buffer.file, kPlaceBytes);
      });
    } else if (buffer.kind == Kind::kShared) {
      call("madvise", madvise, SYS_madvise, part.pointer(), part.size(),
           way == 1 ? MADV_DONTNEED : MADV_REMOVE);
    } else if (way == 1) {
      map_at(part.pointer(), part.size(), kAnonymous | MAP_FIXED);
      buffer.in_pieces = true;
    } else {
      call("madvise", madvise, SYS_madvise, part.pointer(), part.size(),
           way == 2 ? MADV_DONTNEED : MADV_FREE);
    }
  }

  template <class Body>
  void in_child(long child, Body body) {
    if (child == 0) _exit(body());
    int status = 0;
    must(waitpid(static_cast<pid_t>(child), &status, 0) == child, "waitpid");
    const int refusal = status & W_EXITCODE(kChildWasRefused, 0);
    log << " the child's status is " << status - refusal << (refusal != 0 ? kRefused : "");
  }

  // Shared memory loses its pages by calls of which this process hears nothing.
  void discard_unseen(Buffer& buffer) {
    if (buffer.kind != Kind::kShared && buffer.kind != Kind::kMemfd) return;
    const Range part = pages_of(buffer);
    const size_t way = buffer.kind == Kind::kShared ? 0 : below(4);
    if (way == 3) {
      close(open(("/proc/self/fd/" + std::to_string(buffer.file)).c_str(), O_RDWR | O_TRUNC));
    } else {
      // It runs no fork handler, so the cache is as if the other process had been there all along.
      in_child(sys::call(SYS_clone, SIGCHLD, 0, 0, 0, 0), [&] {
        if (way == 0) return sys::status(SYS_madvise, part.start, part.size(), MADV_REMOVE);
        if (way == 1) return sys::status(SYS_ftruncate, buffer.file, 0);
        return sys::status(SYS_fallocate, buffer.file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                           0, part.size());
      });
    }
    must(buffer.file < 0 || ftruncate(buffer.file, kPlaceBytes) == 0, "ftruncate");
    fill(buffer);
    transfer(buffer);
  }

  void resize_or_move(Buffer& buffer) {
    const size_t bytes = buffer.kind == Kind::kShared ? buffer.bytes : some_pages();
    const size_t way = below(3);
    if (way == 0 && buffer.kind == Kind::kPrivate && bytes > buffer.bytes) {
      map_at(buffer.start + buffer.bytes, bytes - buffer.bytes, kAnonymous | MAP_FIXED_NOREPLACE);
      buffer.bytes = bytes;
      buffer.in_pieces = true;
      return;
    }
    // A move that fails may already have cut the tail off, so none shrinks the buffer.
    const bool moves = way == 1;
    const size_t wanted = moves ? std::max(bytes, buffer.bytes) : bytes;
    const int flags = moves ? MREMAP_MAYMOVE | MREMAP_FIXED : 0;
    void* const other_place = pointer_to(address_of(buffer.start) ^ kPlaceBytes);
    // What a raw one does to the boundaries between mappings is a listed limit.
    const long result = wanted > buffer.bytes || buffer.in_pieces
                            ? call<false>("mremap", mremap, SYS_mremap, buffer.start, buffer.bytes,
                                          wanted, flags, other_place)
                            : call("mremap", mremap, SYS_mremap, buffer.start, buffer.bytes, wanted,
                                   flags, other_place);
    if (result < 0) return;
    buffer.start = pointer_to<char>(static_cast<uintptr_t>(result));
    buffer.bytes = wanted;
  }

  void transfer(Buffer& buffer) {
    constexpr std::array<unsigned, 8> kRights{
        0,
        kLocalWrite,
        kLocalWrite,
        kLocalWrite,
        kRemoteRead,
        kLocalWrite | kRemoteWrite,
        kLocalWrite | kRemoteAtomic,
        kLocalWrite | kRemoteRead | kRemoteWrite | kRemoteAtomic};
    const size_t offset = below(2) == 0 ? 0 : below(buffer.bytes);
    const size_t length = offset == 0 ? buffer.bytes : 1 + below(buffer.bytes - offset);
    const unsigned access = kRights.at(below(kRights.size()));
    ibv_mr* region = logged("ibv_reg_mr", [&] {
      return ibv_reg_mr(device::domain(), buffer.start + offset, length, access);
    });
    must(region != nullptr, "ibv_reg_mr");
    log << " bounds " << (region->addr == buffer.start + offset) << ' ' << region->length;
    buffer.regions.push_back(region);
    fill(buffer);
    for (const ibv_mr* held : buffer.regions) {
      const std::string_view own(static_cast<char*>(held->addr), held->length);
      log << (device::send(held->addr, held->length, held->lkey) == own ? " right" : " WRONG");
    }
    const bool keeps = below(4) == 0;
    if (access <= kLocalWrite) return keeps ? void() : deregister_all(buffer);
    const ibv_mr given = *region;
    serve_peer(given, access);
    if (keeps) return;
    deregister_all(buffer);
    if (below(4) == 0) serve_peer(given, 0);
  }

  // Each operation must work if the key has that right, and otherwise fail and change nothing.
  void serve_peer(const ibv_mr& given, unsigned access) {
    const std::lock_guard guard(peer_is_busy);
    static auto& peer = *new Peer(device::domain());
    const std::span bytes(static_cast<char*>(given.addr), given.length);
    std::string expected(bytes.begin(), bytes.end());
    const size_t operation = below(3);
    const unsigned right = std::array{kRemoteRead, kRemoteWrite, kRemoteAtomic}.at(operation);
    const bool may = (access & right) != 0;
    const std::string written(bytes.size(), static_cast<char>(1 + below(255)));
    const size_t counter = -address_of(given.addr) % sizeof(uint64_t);
    bool worked = may;
    if (right == kRemoteRead) {
      worked = peer.read(given.addr, given.rkey, bytes.size()) == expected;
    } else if (right == kRemoteWrite) {
      worked = peer.write(given.addr, given.rkey, written) == IBV_WC_SUCCESS;
      if (may) expected = written;
    } else if (counter + sizeof(uint64_t) <= bytes.size()) {
      expected[counter] = bytes[counter] = 0;
      worked = peer.add_one(&bytes[counter], given.rkey) == IBV_WC_SUCCESS;
      expected[counter] = may ? 1 : 0;
    }
    log << " peer " << operation << ' ' << may
        << (worked == may && std::ranges::equal(bytes, expected) ? " right" : " WRONG");
  }

  void deregister_all(Buffer& buffer) {
    for (ibv_mr* region : std::exchange(buffer.regions, {})) {
      log << " gives " << logged("ibv_dereg_mr", [&] { return ibv_dereg_mr(region); });
    }
  }

  void make_mistakes(const Buffer& buffer) {
    char* const hole = pointer_to<char>(buffer.places.end - kPage);
    if (!kForkProtection) {
      log << ' ' << logged("ibv_reg_mr", [&] {
        return ibv_reg_mr(device::domain(), hole, 1, kLocalWrite);
      });
    }
    log << ' ' << logged("ibv_reg_mr", [&] {
      return ibv_reg_mr(device::domain(), buffer.start, 1, kRemoteWrite);
    });
    if (!buffer.is_mapping()) return;
    call("munmap", munmap, SYS_munmap, buffer.start + 1, kPage);
    call("madvise", madvise, SYS_madvise, hole, kPage, MADV_DONTNEED);
    map_at(buffer.start, kPage, MAP_PRIVATE | MAP_FIXED);
    map_at(buffer.start, kPage, kAnonymous | MAP_FIXED_NOREPLACE);
  }

  // With fork protection a child lacks what is registered, so there the program lets go first.
  void fork_and_look(Buffer& buffer) {
    if (kForkProtection) deregister_all(buffer);
    const std::string before(buffer.start, buffer.bytes);
    in_child(fork(), [&] {
      const bool same = std::memcmp(before.data(), buffer.start, before.size()) == 0;
      const bool grows =
          !buffer.is_mapping() ||
          mremap(buffer.start, buffer.bytes, 2 * buffer.bytes, MREMAP_MAYMOVE) != MAP_FAILED;
      return (same ? 0 : 1) + (grows ? 0 : kChildWasRefused);
    });
  }

  std::mt19937_64 random_;
  bool raw_;
  bool forks_;
  std::array<Buffer, kBuffers> buffers_;
};

std::vector<Worker> workers;
size_t steps_at_exit = 0;

void run_workers(size_t steps) {
  std::vector<std::jthread> others;
  for (size_t number = 1; number < kThreads; ++number) {
    others.emplace_back([=] { workers[number].run(steps); });
    if (kForkProtection) others.back().join();
  }
  workers[0].run(steps);
  others.clear();
  for (int round = 0; round < 3 && !kForkProtection; ++round) workers[0].fork_beside_frees();
}

void finish() {
  run_workers(steps_at_exit);
  for (const Worker& worker : workers) std::cout << worker.log.str() << '\n';
  std::cout << device::kernel_registrations() << std::endl;
}

// The handler is installed before the first registration, and so runs after those of pinwatch.
void run(uint64_t seed, size_t steps, bool raw) {
  mallopt(M_MMAP_THRESHOLD, 200 * kKiB);
  device::domain();
  std::atexit(finish);
  for (size_t number = 0; number < kThreads; ++number) workers.emplace_back(seed, number, raw);
  steps_at_exit = steps / 4;
  run_workers(steps - steps_at_exit);
}

}  // namespace
}  // namespace pinwatch::test

int main(int argc, char** argv) try {
  if (argc < 3) throw std::invalid_argument("usage: generated SEED STEPS [raw]");
  pinwatch::test::run(std::stoull(argv[1]), std::stoull(argv[2]), argc > 3);
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  _exit(1);
}
