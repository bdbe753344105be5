// Misuses the keys of a cache that it has opened itself, on io_uring or, with an argument, on the
// first RDMA device.
#include <pinwatch/pinwatch.h>

#include <string>

#include "examples/loopback/io_uring.h"
#include "examples/loopback/verbs.h"
#include "tests/sanitizer/common.h"

namespace {

constexpr uint32_t kLocal = PINWATCH_LOCAL_WRITE;
constexpr uint32_t kRights = kLocal | PINWATCH_REMOTE_WRITE;

std::unique_ptr<loopback::IoUring> ring;
std::unique_ptr<loopback::Verbs> card;
pinwatch_cache* cache = nullptr;

pinwatch_lease acquire(void* buffer, size_t bytes) {
  pinwatch_lease lease{};
  need(pinwatch_acquire(cache, buffer, bytes, card ? kRights : kLocal, &lease) == 0);
  return lease;
}

void write_into(uintptr_t address, const pinwatch_region& region) {
  auto* const target = reinterpret_cast<char*>(address);  // NOLINT(performance-no-int-to-ptr)
  if (ring) return ring->receive(target, "data", region.lkey);
  need(card->write_as_peer(target, region.rkey, "data") == IBV_WC_SUCCESS);
}

std::string send(const void* buffer, const pinwatch_region& region) {
  return ring ? ring->send(buffer, 4, region.lkey) : card->send(buffer, 4, region.lkey);
}

// Each buffer is freed under an idle region, and its neighbours go on using that.
void correct() {
  for (size_t round = 0; round < 60; ++round) {
    const size_t bytes = round % 3 == 0 ? kLarge : 100 + round;
    char* const buffer = allocate(bytes);
    pinwatch_lease lease = acquire(buffer, bytes);
    write_into(reinterpret_cast<uintptr_t>(buffer), *lease.region);
    need(send(buffer, *lease.region) == "data");
    pinwatch_release(&lease);
    free(buffer);
  }
}

void written_after_the_free() {
  char* const buffer = allocate(kSmall);
  const auto address = reinterpret_cast<uintptr_t>(buffer);
  pinwatch_lease lease = acquire(buffer, kSmall);
  const pinwatch_region keys = *lease.region;
  pinwatch_release(&lease);
  free(buffer);  // error: written after it was freed: 4 bytes changed from offset 40
  write_into(address + 40, keys);
}

void lease_outlives_its_pages() {
  char* const buffer = map_pages(kLarge);
  pinwatch_lease lease = acquire(buffer, kLarge);
  madvise(buffer, kLarge, MADV_DONTNEED);  // error: used lkey .* after its memory was discarded
  send(buffer, *lease.region);
  pinwatch_release(&lease);
}

}  // namespace

int main(int argc, char** /*argv*/) try {
  fix_the_threshold();
  if (argc > 1) {
    card = loopback::Verbs::open();
    need(card && pinwatch_cache_open_verbs(card->domain(), nullptr, &cache) == 0);
  } else {
    ring = std::make_unique<loopback::IoUring>();
    need(pinwatch_cache_open_io_uring(ring->descriptor(), nullptr, &cache) == 0);
  }
  correct();
  written_after_the_free();
  lease_outlives_its_pages();
  need(pinwatch_cache_close(cache) == 0);
  std::puts("finished");
} catch (const std::exception& error) {
  std::puts(error.what());
  return 3;
}
