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
  if (has_table_) io_uring_unregister_buffers(&ring_);
  io_uring_queue_exit(&ring_);
  close(file_);
}

uint32_t IoUring::pin(void* address, size_t length) {
  if (!has_table_) {
    const std::vector<iovec> none(1024);
    check(io_uring_register_buffers_tags(&ring_, none.data(), nullptr, 1024),
          "making the buffer table");
    has_table_ = true;
  }
  const iovec buffer{address, length};
  check(io_uring_register_buffers_update_tag(&ring_, next_slot_, &buffer, nullptr, 1),
        "registering a buffer");
  return next_slot_++;
}

void IoUring::unpin(uint32_t key) {
  const iovec none{};
  check(io_uring_register_buffers_update_tag(&ring_, key, &none, nullptr, 1),
        "deregistering a buffer");
  if (key + 1 == next_slot_) --next_slot_;
}

int IoUring::submit(const char* what) {
  check(io_uring_submit(&ring_), "io_uring_submit");
  io_uring_cqe* completion = nullptr;
  int waited = 0;
  while ((waited = io_uring_wait_cqe(&ring_, &completion)) == -EINTR) {
  }
  check(waited, "io_uring_wait_cqe");
  const int result = completion->res;
  io_uring_cqe_seen(&ring_, completion);
  return check(result, what);
}

std::string IoUring::send(const void* address, size_t length, uint32_t key) {
  io_uring_prep_write_fixed(io_uring_get_sqe(&ring_), file_, address, static_cast<unsigned>(length),
                            0, static_cast<int>(key));
  const int written = submit("writing a fixed buffer");
  std::string arrived(static_cast<size_t>(written), '\0');
  if (pread(file_, arrived.data(), arrived.size(), 0) != written) check(-EIO, "reading it back");
  return arrived;
}

void IoUring::receive(void* address, std::string_view bytes, uint32_t key) {
  if (pwrite(file_, bytes.data(), bytes.size(), 0) < 0) check(-errno, "writing the file");
  io_uring_prep_read_fixed(io_uring_get_sqe(&ring_), file_, address,
                           static_cast<unsigned>(bytes.size()), 0, static_cast<int>(key));
  submit("reading into a fixed buffer");
}

}  // namespace loopback
