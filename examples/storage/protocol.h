// A disk in the server's memory. As in NFS over RDMA, the client grants its buffer for one request,
// the server moves the data, and its reply takes the key back. Both ends have one byte order.
#pragma once

#include <cstdint>

namespace storage {

inline constexpr uint32_t kLargestTransfer = 256 << 10;

enum class Operation : uint32_t { kRead, kWrite };

struct Message {
  Operation operation = Operation::kRead;
  uint32_t length = 0;
  uint64_t offset = 0;
  uint64_t address = 0;  // of the client's buffer
  uint32_t rkey = 0;
  uint32_t may_invalidate = 0;  // only a type 2 window can be
  int32_t error = 0;            // in the reply
};

}  // namespace storage
