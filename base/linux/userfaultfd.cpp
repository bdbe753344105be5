#include "base/linux/userfaultfd.h"
#include "base/linux/kernel_trials.h"

#include "base/containers/arena.h"
#include "base/scoped.h"
#include "base/threads.h"

namespace pinwatch::userfaultfd {
namespace {

// Before Linux 5.11 the flag is unknown, and vm.unprivileged_userfaultfd alone decides.
Descriptor create() {
  constexpr int kFlags = O_CLOEXEC | O_NONBLOCK;
  Descriptor descriptor(sys::status(SYS_userfaultfd, kFlags | linux_abi::kUffdUserModeOnly));
  if (descriptor.get() == -EINVAL) descriptor = Descriptor(sys::status(SYS_userfaultfd, kFlags));
  if (descriptor.valid()) return descriptor;
  const Descriptor device = Descriptor::open("/dev/userfaultfd", O_RDWR);
  if (!device.valid()) return descriptor;
  return Descriptor(sys::status(SYS_ioctl, device.get(), linux_abi::kUffdNewDescriptor,
                                kFlags | linux_abi::kUffdUserModeOnly));
}

// A thread that changes registered pages, and so waits for us to read its events.
class Changer : Immovable {
 public:
  using Changes = void(uintptr_t page);

  Changer(Changes* changes, uintptr_t page) : changes_(changes), page_(page) {}

  // The kernel counts a thread for a moment after it has returned, which would fail an unshare.
  ~Changer() {
    if (started_) sys::poll_until(sys::kSecond, [&] { return !sys::thread_exists(ended_as_); });
  }

  [[nodiscard]] bool started() const { return started_; }
  [[nodiscard]] bool done() const { return !started_ || ended_as_.load() != 0; }

 private:
  static void run(void* argument) {
    auto& self = *static_cast<Changer*>(argument);
    self.changes_(self.page_);
    self.ended_as_.store(sys::thread_id());
  }

  Changes* changes_;
  uintptr_t page_;
  std::atomic<int> ended_as_{0};  // the thread's id
  bool started_ = start_background_thread("pinwatch-trial", run, this, kSmallStack);
};

void unmap_page(uintptr_t page) { sys::call(SYS_munmap, page, page_size()); }

// An unmap that leaves no gap, in which another thread could map something.
void replace_page(uintptr_t page) {
  sys::call(SYS_mmap, page, page_size(), PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
}

// For three pages, of which none is left.
void unmap_discard_and_move(uintptr_t first) {
  const size_t page = page_size();
  unmap_page(first);
  sys::call(SYS_madvise, first + page, page, MADV_DONTNEED);
  const bool moved = sys::call(SYS_mremap, first + page, page, page, MREMAP_MAYMOVE | MREMAP_FIXED,
                               first + 2 * page) > 0;
  if (!moved) unmap_page(first + page);
  unmap_page(first + 2 * page);
}

// No wait here has a timeout, which could run out on a busy machine and give a wrong verdict. A
// call either raises an event or returns.
class EventTrial {
 public:
  static constexpr size_t kPages = 5;

  EventTrial(int descriptor, uintptr_t pages) : descriptor_(descriptor), pages_(pages) {}

  // The trials unmap the pages.
  Trial run() {
    const bool shows_each = probe_shows_each_unmap();
    remove_and_unmap(page(0), page(2));
    const Changer changer(unmap_discard_and_move, page(2));
    read_until_done(changer);
    if (!changer.started()) remove_and_unmap(page(2), page(kPages));
    if (!changer.started() || no_room_) return Trial::kThreads;
    if (!unmap_ || !discard_ || !move_) return Trial::kEvents;
    return shows_each && probe(descriptor_) == 0 ? Trial::kPassed : Trial::kProbe;
  }

 private:
  template <class Condition>
  static void wait_for(Condition holds) {
    sys::poll_until(sys::kNever, holds);
  }

  [[nodiscard]] uintptr_t page(size_t index) const { return pages_ + index * page_size(); }

  [[nodiscard]] volatile bool& is_old(size_t index) const {
    return *pointer_to<volatile bool>(page(index));
  }

  // The kernel counts an unmap before it takes the page away.
  void wait_until_inside(const Changer& changer, size_t index) {
    wait_for([&] { return !is_old(index) || changer.done(); });
    no_room_ |= is_old(index);
  }

  bool probe_shows_each_unmap() {
    is_old(0) = true;
    is_old(1) = true;
    const Changer first(replace_page, page(0));
    wait_until_inside(first, 0);
    const bool shows_one = probe(descriptor_) == -EAGAIN;
    const Changer second(replace_page, page(1));
    wait_until_inside(second, 1);

    const auto one_is_done = [&] { return first.done() || second.done(); };
    const bool both_wait = !one_is_done();
    wait_for([&] { return read_one() || one_is_done(); });
    wait_for(one_is_done);
    const bool shows_the_other = probe(descriptor_) == -EAGAIN;

    read_until_done(first);
    read_until_done(second);
    return shows_one && both_wait && shows_the_other;
  }

  void read_until_done(const Changer& changer) {
    wait_for([&] {
      read_one();
      return changer.done();
    });
  }

  bool read_one() {
    std::array<uffd_msg, 1> room{};
    if (read(descriptor_, room).empty()) return false;
    const uffd_msg& message = room[0];
    unmap_ |= message.event == UFFD_EVENT_UNMAP && message.arg.remove.start == page(2);
    discard_ |= message.event == UFFD_EVENT_REMOVE;
    move_ |= message.event == UFFD_EVENT_REMAP;
    return true;
  }

  void remove_and_unmap(uintptr_t start, uintptr_t end) const {
    remove(descriptor_, {start, end});
    unmap_private(pointer_to(start), end - start);
  }

  int descriptor_;
  uintptr_t pages_;
  bool no_room_ = false;  // for a thread or a mapping
  bool unmap_ = false;
  bool discard_ = false;
  bool move_ = false;
};

}  // namespace

Descriptor open() {
  constexpr uint64_t kNeeded = UFFD_FEATURE_EVENT_UNMAP | UFFD_FEATURE_EVENT_REMOVE |
                               UFFD_FEATURE_EVENT_REMAP | UFFD_FEATURE_PAGEFAULT_FLAG_WP;
  // With the further feature, which came in Linux 6.7, any file can be registered.
  for (const uint64_t features : {kNeeded | linux_abi::kUffdFeatureAsyncWriteProtect, kNeeded}) {
    Descriptor descriptor = create();
    if (!descriptor.valid()) return descriptor;
    uffdio_api handshake{.api = UFFD_API, .features = features, .ioctls = 0};
    // A kernel without write protection may succeed, and only leave it out of its answer.
    if (sys::call(SYS_ioctl, descriptor.get(), UFFDIO_API, &handshake) == 0 &&
        (handshake.features & features) == features) {
      return descriptor;
    }
  }
  return Descriptor(-EOPNOTSUPP);
}

Trial first_failed_trial(int descriptor) {
  if (descriptor < 0) return descriptor == -EOPNOTSUPP ? Trial::kWriteProtection : Trial::kOpen;
  // Valgrind runs one thread at a time, and lets no other run while one is inside munmap.
  if (kernel_trials::runs_under_valgrind()) return Trial::kThreads;
  const size_t bytes = EventTrial::kPages * page_size();
  void* const pages = map_private(bytes);
  if (pages == nullptr) return Trial::kThreads;
  sys::call(SYS_munlock, pages, bytes);  // after mlockall they could not be discarded
  if (add(descriptor, Range::clamped(address_of(pages), bytes)) == 0) {
    return EventTrial(descriptor, address_of(pages)).run();
  }
  unmap_private(pages, bytes);
  return Trial::kWriteProtection;
}

}  // namespace pinwatch::userfaultfd
