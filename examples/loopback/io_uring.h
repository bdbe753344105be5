#pragma once

#include <liburing.h>

#include "examples/loopback/loopback.h"

namespace loopback {

// Writes fixed buffers to a file in memory, and reads them back.
class IoUring final : public Device {
 public:
  IoUring();
  ~IoUring() override;

  [[nodiscard]] int descriptor() const { return ring_.ring_fd; }

  [[nodiscard]] std::string name() const override { return "io_uring fixed buffers"; }
  uint32_t pin(void* address, size_t length) override;
  void unpin(uint32_t key) override;
  std::string send(const void* address, size_t length, uint32_t key) override;

  // The other way: the bytes arrive in the fixed buffer.
  void receive(void* address, std::string_view bytes, uint32_t key);

 private:
  int submit(const char* what);

  io_uring ring_{};
  int file_ = -1;
  bool has_table_ = false;
  uint32_t next_slot_ = 0;
};

}  // namespace loopback
