// A program that registers, transfers and deregisters for each message, on real pinned memory. A
// transfer writes an io_uring fixed buffer to a file in memory.
#include <liburing.h>
#include <pinwatch/pinwatch.h>
#include <unistd.h>

#include <string>

#include "tests/bench/contest.h"

namespace pinwatch::bench {
namespace {

class Ring {
 public:
  Ring() {
    if (io_uring_queue_init(4, &ring_, 0) != 0) cannot_run("the kernel refuses io_uring");
  }
  ~Ring() {
    io_uring_queue_exit(&ring_);
    close(file_);
  }
  Ring(const Ring&) = delete;
  Ring& operator=(const Ring&) = delete;

  io_uring* get() { return &ring_; }

  void transfer(const Pages& message, uint32_t buffer) {
    io_uring_prep_write_fixed(io_uring_get_sqe(&ring_), file_, message.at(),
                              static_cast<unsigned>(message.bytes()), 0, static_cast<int>(buffer));
    io_uring_submit_and_wait(&ring_, 1);
    io_uring_cqe* completion = nullptr;
    test::must(io_uring_wait_cqe(&ring_, &completion) == 0 &&
                   completion->res == static_cast<int>(message.bytes()),
               "the transfer");
    io_uring_cqe_seen(&ring_, completion);
  }

 private:
  io_uring ring_{};
  int file_ = memfd_create("messages", MFD_CLOEXEC);
};

// The first message also faults in its pages and the file's.
template <class Send>
void time_messages(State& state, Send send) {
  send();
  for ([[maybe_unused]] auto step : state) send();
}

void without_cache(State& state, size_t bytes) {
  const Pages message(bytes / kPage);
  Ring ring;
  test::must(io_uring_register_buffers_sparse(ring.get(), 1) == 0, "making the buffer table");
  const auto set_buffer = [&](iovec buffer) {
    if (io_uring_register_buffers_update_tag(ring.get(), 0, &buffer, nullptr, 1) != 1) {
      cannot_run("the kernel does not pin the message");
    }
  };
  time_messages(state, [&] {
    set_buffer({message.at(), bytes});
    ring.transfer(message, 0);
    set_buffer({});
  });
}

void with_cache(State& state, size_t bytes) {
  const Pages message(bytes / kPage);
  Ring ring;
  pinwatch_cache* cache = nullptr;
  test::must(pinwatch_cache_open_io_uring(ring.get()->ring_fd, nullptr, &cache) == 0, "opening");
  time_messages(state, [&] {
    pinwatch_lease lease;
    if (pinwatch_acquire(cache, message.at(), bytes, 0, &lease) != 0) {
      cannot_run("the kernel does not pin the message");
    }
    ring.transfer(message, lease.region->lkey);
    pinwatch_release(&lease);
  });
  pinwatch_cache_close(cache);
}

}  // namespace
}  // namespace pinwatch::bench

int main(int argc, char** argv) {
  using namespace pinwatch::bench;  // NOLINT(google-build-using-namespace)
  for (size_t kibibytes = 4; kibibytes <= 4096; kibibytes *= 4) {
    const std::string size = std::to_string(kibibytes);
    add(("plain_" + size).c_str(), without_cache, kibibytes * kKiB);
    add(("cached_" + size).c_str(), with_cache, kibibytes * kKiB);
  }
  return run_added(argc, argv);
}
