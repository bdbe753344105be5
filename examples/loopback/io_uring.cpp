#include "examples/loopback/io_uring.h"

#include <sys/mman.h>
#include <unistd.h>

#include <system_error>
#include <vector>

namespace loopback {
namespace {

int check(int result, const char* what) {
  if (result < 0) throw std::system_error(-result, std::generic_category(), what);
  return result;
}

}  // namespace

IoUring::IoUring() {
  check(io_uring_queue_init(4, &ring_, 0), "io_uring_queue_init");
  file_ = memfd_create("loopback", MFD_CLOEXEC);
}

IoUring::~IoUring() {
  // Closing the ring would unpin too, but only some time later.
  if (pinned_ != 0) io_uring_unregister_buffers(&ring_);
  io_uring_queue_exit(&ring_);
  close(file_);
}

uint32_t IoUring::pin(void* address, size_t length) {
  if (pinned_ == 0) {
    const std::vector<iovec> none(1024);
    check(io_uring_register_buffers_tags(&ring_, none.data(), nullptr, 1024),
          "making the buffer table");
  }
  const iovec buffer{address, length};
  check(io_uring_register_buffers_update_tag(&ring_, pinned_, &buffer, nullptr, 1),
        "registering a buffer");
  return pinned_++;
}

std::string IoUring::send(const void* address, size_t length, uint32_t key) {
  io_uring_prep_write_fixed(io_uring_get_sqe(&ring_), file_, address, static_cast<unsigned>(length),
                            0, static_cast<int>(key));
  check(io_uring_submit(&ring_), "io_uring_submit");
  io_uring_cqe* completion = nullptr;
  int waited = 0;
  while ((waited = io_uring_wait_cqe(&ring_, &completion)) == -EINTR) {
  }
  check(waited, "io_uring_wait_cqe");
  const int written = completion->res;
  io_uring_cqe_seen(&ring_, completion);
  std::string arrived(static_cast<size_t>(check(written, "writing a fixed buffer")), '\0');
  if (pread(file_, arrived.data(), arrived.size(), 0) != written) check(-EIO, "reading it back");
  return arrived;
}

}  // namespace loopback
