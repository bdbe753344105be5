// The queue pairs and type 1 windows of the device in pinning_verbs.h. Unlike Soft-RoCE it enforces
// a window's bounds, and gives the lowest free index to a new window at once, with the same key.
// Bytes move through the pinned pages, inside the call that posts the request.
#pragma once

#include <infiniband/verbs.h>

#include <atomic>
#include <cstddef>

#pragma GCC visibility push(default)
namespace pinwatch::test::strict_windows {

// A test sets these before it opens a domain.
struct Traits {
  std::atomic<int> max_windows{0};  // with -1 the device has none, and with 0 no transfers either
  std::atomic<size_t> max_pairs{SIZE_MAX};
  std::atomic<bool> is_iwarp{false};
  std::atomic<bool> port_is_down{false};
  // These four are faults.
  std::atomic<bool> port_hangs{false};  // a query of it never returns
  std::atomic<bool> keeps_old_keys{false};
  std::atomic<bool> drops_writes_to_windows{false};
  std::atomic<bool> fails_next_bind{false};
  // It runs on the thread that posts, as a signal handler could.
  std::atomic<void (*)()> during_next_bind{nullptr};
  // The device then answers no query, and refuses to end a region or a window.
  std::atomic<bool> is_removed{false};
};
extern Traits traits;

struct Counts {
  size_t windows = 0;  // open now
  size_t pairs = 0;
  size_t binds = 0;
  size_t refusals = 0;  // by a device that is removed
};
Counts counts();

// An event for each queue pair of the device, as after a fault of the card.
void raise_on_each_pair(ibv_context* device, ibv_event_type type);

// The rest is for pinning_verbs.cpp.
void equip(ibv_context& device);
bool refuses();
void describe(ibv_device_attr& device);
void add_region(const ibv_mr& region, unsigned access);
bool remove_region(const ibv_mr& region);  // false while a window is bound over it
bool add_pair(ibv_qp& pair);
void remove_pair(const ibv_qp& pair);
bool uses(const ibv_pd* domain);

}  // namespace pinwatch::test::strict_windows
#pragma GCC visibility pop
