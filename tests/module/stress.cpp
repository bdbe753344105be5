// Random calls of the module from several threads, in processes that are killed at a random moment.
//
//   module-stress PROCESSES SEED
//
// The seed fixes each thread's calls, but not how they interleave. tests/module/checks.sh looks for
// the kernel's warnings and leaks afterwards.
#include <linux/mempolicy.h>
#include <poll.h>
#include <sys/wait.h>

#include <random>

#include "examples/loopback/verbs.h"
#include "tests/module/device.h"

namespace pinwatch::test {
namespace {

constexpr size_t kPages = 64;
constexpr size_t kSlots = 48;

// In shared memory, so that it outlives the processes.
struct Tally {
  std::atomic<uint64_t> calls;
  std::atomic<uint64_t> errors;
  std::array<std::atomic<uint64_t>, PW_MAYBE_LOST + 1> verdicts;
  std::atomic<bool> wrong;
};

struct Process {
  Tally& tally;
  Device device{};
  Pages pages{kPages};
  Descriptor file{memfd_create("stress", 0)};
  std::unique_ptr<loopback::Verbs> verbs = loopback::Verbs::open();
};

class Caller {
 public:
  Caller(Process& process, uint64_t seed) : process_(process), random_(seed) {}

  void run() {
    while (true) {
      ++process_.tally.calls;
      if (below(2) == 0) {
        change_memory();
      } else if (call_the_module() < 0) {
        ++process_.tally.errors;
      }
    }
  }

 private:
  size_t below(size_t limit) { return random_() % limit; }

  Range some_pages() {
    const size_t first = below(kPages);
    return Range::clamped(address_of(process_.pages.at(first)),
                          (1 + below(std::min<size_t>(kPages - first, 12))) * kPage);
  }

  uint64_t any_word() {
    const std::array<uint64_t, 8> words{0,
                                        below(kSlots),
                                        random_(),
                                        -kPage,
                                        UINT64_MAX,
                                        some_pages().start,
                                        address_of(process_.device.mapping()),
                                        (random_() >> below(64)) & -kPage};
    return words.at(below(words.size()));
  }

  int watch_and_pin() {
    const Range pages = some_pages();
    const int slot = process_.device.watch(pages, below(2) == 0 ? pages : Range{}, random_());
    pins_.at(below(pins_.size()))
        .reset(ibv_reg_mr(process_.verbs->domain(), pages.pointer(), pages.size(),
                          unsigned{IBV_ACCESS_LOCAL_WRITE}));
    if (slot >= static_cast<int>(kSlots)) return process_.device.call(PW_UNWATCH, slot);
    return process_.device.record(slot, below(2) == 0 ? PW_RECORD_UNSHARED : 0);
  }

  int next() {
    const auto event = process_.device.next(below(4) == 0 ? any_word() : UINT64_MAX);
    if (!event) return 0;
    if (event->verdict == PW_KEPT || event->verdict > PW_MAYBE_LOST || event->start >= event->end ||
        event->slot >= PW_SLOTS) {
      process_.tally.wrong = true;
    } else {
      ++process_.tally.verdicts.at(event->verdict);
    }
    return 0;
  }

  int call_the_module() {
    const Device& device = process_.device;
    const std::array<unsigned long, 6> commands{
        PW_GET_VERSION, PW_WATCH,   PW_RECORD,
        PW_NEXT,        PW_UNWATCH, _IOWR(PW_IOCTL_TYPE, 0, int) + below(256)};
    std::array<uint64_t, 5> words{any_word(), any_word(), below(2) * any_word(),
                                  below(2) * any_word(), any_word()};
    pollfd waiting{device.get(), POLLIN, 0};
    switch (below(13)) {
      case 0:
      case 1:
        return watch_and_pin();
      case 2:
        return device.call(PW_UNWATCH, below(kSlots));
      case 3:
        return device.record(static_cast<int>(below(kSlots)), static_cast<uint32_t>(below(5)));
      case 4:
        return device.call(commands.at(below(commands.size())), &words);
      case 5:  // a pointer that is bad, or into memory that is changing
        return device.call(commands.at(below(commands.size())),
                           below(2) == 0 ? some_pages().start : below(kSlots));
      case 6:
        return poll(&waiting, 1, static_cast<int>(below(2)));
      case 7: {
        const Device other;
        return other.watch(some_pages()) +
               static_cast<int>(other.mark(static_cast<int>(below(PW_SLOTS))));
      }
      case 8:
        return Descriptor(device.call(PW_REOPEN,
                                      below(2) == 0 ? address_of(device.mapping()) : any_word()))
            .get();
      default:
        return next();
    }
  }

  void change_memory() {
    const Range pages = some_pages();
    const auto on_pages = [&](long number, auto... rest) {
      sys::call(number, pages.start, pages.size(), rest...);
    };
    const int file = process_.file.get();
    const unsigned long nodes = 1 + below(2);
    switch (below(16)) {
      case 0:
        return on_pages(SYS_mmap, kReadWrite, kAnonymous | MAP_FIXED, -1, 0);
      case 1:
        return on_pages(SYS_mmap, kReadWrite,
                        (below(2) == 0 ? MAP_SHARED : MAP_PRIVATE) | MAP_FIXED, file,
                        below(4) * kPage);
      case 2:
        return on_pages(SYS_mprotect,
                        std::array{PROT_NONE, PROT_READ, kReadWrite, kReadWrite}.at(below(4)));
      case 3:
        return on_pages(SYS_mbind, MPOL_BIND, &nodes, 3, MPOL_MF_MOVE);
      case 4:
        sys::call(SYS_ftruncate, file, below(2) == 0 ? kPages * kPage : below(16) * kPage);
        return;
      case 5:
        on_pages(SYS_mremap, pages.size(), MREMAP_MAYMOVE | MREMAP_FIXED,
                 process_.pages.at(below(kPages - 12)));
        return on_pages(SYS_mmap, kReadWrite, kAnonymous | MAP_FIXED, -1, 0);
      case 6:
        if (below(16) == 0 && sys::call(SYS_clone, SIGCHLD, 0, 0, 0, 0) == 0) {
          _exit(next() + static_cast<int>(process_.device.counter()));
        }
        return;
      default:
        return on_pages(
            SYS_madvise,
            std::array{MADV_DONTNEED, MADV_FREE, MADV_REMOVE, MADV_PAGEOUT, MADV_COLD}.at(
                below(5)));
    }
  }

  struct Deregister {
    void operator()(ibv_mr* region) const { ibv_dereg_mr(region); }
  };

  Process& process_;
  std::mt19937_64 random_;
  std::array<std::unique_ptr<ibv_mr, Deregister>, 8> pins_;
};

[[noreturn]] void call_until_killed(Tally& tally, uint64_t seed) {
  signal(SIGCHLD, SIG_IGN);
  Process process{tally};
  must(process.verbs != nullptr, "opening an RDMA device");
  for (uint64_t index = 0; index < 4; ++index) {
    std::thread([&process, own = seed * 4 + index] { Caller(process, own).run(); }).detach();
  }
  while (true) pause();
}

int stress(long processes, uint64_t seed) {
  auto& tally = *new (map(nullptr, sizeof(Tally), MAP_SHARED | MAP_ANONYMOUS)) Tally{};
  std::mt19937_64 random(seed);
  for (long done = 0; done < processes; ++done) {
    const uint64_t own = random();
    const pid_t child = fork();
    if (child == 0) call_until_killed(tally, own);
    // One in eight dies while it opens the device. The others get as far as this many calls.
    const uint64_t last = tally.calls + random() % 3000;
    if (done % 8 != 0 && !eventually([&] { return tally.calls >= last; })) tally.wrong = true;
    sys::sleep_for(static_cast<sys::Nanos>(random() % 5000) * sys::kMicrosecond);
    kill(child, SIGKILL);
    int status = 0;
    if (waitpid(child, &status, 0) != child || status != SIGKILL) tally.wrong = true;
  }
  std::printf(
      "seed %lu: %ld processes killed after %lu calls, %lu refused; %lu unmapped, %lu lost, %lu "
      "maybe lost\n",
      seed, processes, tally.calls.load(), tally.errors.load(), tally.verdicts[PW_UNMAPPED].load(),
      tally.verdicts[PW_LOST].load(), tally.verdicts[PW_MAYBE_LOST].load());
  const bool saw_each = std::all_of(tally.verdicts.begin() + 1, tally.verdicts.end(),
                                    [](const auto& count) { return count != 0; });
  return !tally.wrong && saw_each && tally.errors != 0 ? 0 : 1;
}

}  // namespace
}  // namespace pinwatch::test

int main(int argc, char** argv) try {
  if (argc != 3) throw std::invalid_argument("usage: module-stress PROCESSES SEED");
  return pinwatch::test::stress(std::stol(argv[1]), std::stoull(argv[2]));
} catch (const std::exception& error) {
  std::puts(error.what());
  return 1;
}
