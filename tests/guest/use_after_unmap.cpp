// A plain libibverbs program with a bug: a peer still has the key of a buffer that it unmaps.
#include <sys/mman.h>

#include <cstdio>

#include "examples/loopback/verbs.h"

int main() try {
  constexpr size_t kBytes = 4096;
  const auto device = loopback::Verbs::open();
  const loopback::Link link(device->domain());
  char byte = 'x';
  const auto source = device->register_buffer(&byte, 1, 0);
  void* buffer = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  const auto exposed =
      device->register_buffer(buffer, kBytes, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
  munmap(buffer, kBytes);  // the guilty line
  const ibv_sge piece{reinterpret_cast<uintptr_t>(&byte), 1, source->lkey};
  std::printf("the peer's write: %s\n",
              ibv_wc_status_str(link.far.write(piece, buffer, exposed->rkey)));
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 2;
}
