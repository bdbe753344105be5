// A libibverbs.so.1 for machines with no RDMA device. Its registrations and queues pin real pages,
// as io_uring fixed buffers, so the kernel holds them to RLIMIT_MEMLOCK. All else is simulated.
#pragma once

#include <infiniband/verbs.h>

#include <string>

#pragma GCC visibility push(default)
namespace pinwatch::test::pinning_verbs {

ibv_pd* open_domain();

// The bytes that the device finds through a key.
std::string read(const void* address, size_t length, uint32_t key);
bool is_registered(uint32_t key);

struct Counts {
  size_t registrations = 0;
  size_t registered_bytes = 0;
  size_t paged_registrations = 0;
};
Counts counts();

// Whether ibv_rereg_mr works. Soft-RoCE has none.
void allow_reregistration(bool allowed);

}  // namespace pinwatch::test::pinning_verbs
#pragma GCC visibility pop
