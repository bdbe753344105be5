// Sends three messages, each from a new mapping at the same address, and says what arrived.
//
//   stale-demo plain      through a cache that knows only addresses
//   stale-demo pinwatch   through pinwatch
//
// Exits with 0 if all arrived right, 1 if any arrived wrong, and 2 if it could not run.
#include <pinwatch/pinwatch.h>
#include <sys/mman.h>

#include <cstdio>
#include <system_error>

#include "examples/loopback/plain_cache.h"
#ifdef LOOPBACK_HAS_IO_URING
#include "examples/loopback/io_uring.h"
#endif
#ifdef LOOPBACK_HAS_VERBS
#include "examples/loopback/verbs.h"
#endif

namespace {

constexpr size_t kBufferBytes = size_t{256} << 10;

void check(int result, const char* what) {
  if (result < 0) throw std::system_error(-result, std::generic_category(), what);
}

template <class Send>
int send_messages(Send send) {
  int wrong = 0;
  void* address = nullptr;
  for (const std::string message : {"first message ", "second message", "third message "}) {
    // The address is only a hint. The kernel reuses one that has just become free anyway.
    address =
        mmap(address, kBufferBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (address == MAP_FAILED) check(-errno, "mmap");
    auto* buffer = static_cast<char*>(address);
    message.copy(buffer, message.size());
    const std::string arrived = send(buffer, message.size());
    std::printf("  %p  sent \"%s\"  arrived \"%s\"  %s\n", address, message.c_str(),
                arrived.c_str(), arrived == message ? "right" : "WRONG");
    std::fflush(stdout);
    if (arrived != message) ++wrong;
    munmap(address, kBufferBytes);
  }
  return wrong;
}

int with_plain_cache(loopback::Device& device) {
  loopback::PlainCache cache(device);
  return send_messages([&](char* buffer, size_t length) {
    return device.send(buffer, length, cache.key_for(buffer, kBufferBytes));
  });
}

int with_pinwatch(loopback::Device& device, pinwatch_cache* cache) {
  const int wrong = send_messages([&](char* buffer, size_t length) {
    pinwatch_lease lease;
    check(pinwatch_acquire(cache, buffer, kBufferBytes, 0, &lease), "pinwatch_acquire");
    std::string arrived = device.send(buffer, length, lease.region->lkey);
    pinwatch_release(&lease);
    return arrived;
  });
  check(pinwatch_cache_close(cache), "pinwatch_cache_close");
  return wrong;
}

template <class Open>
int run_on(loopback::Device& device, bool plain, Open open_cache) {
  std::printf("%s, on %s:\n", plain ? "A plain address-keyed cache" : "pinwatch",
              device.name().c_str());
  if (plain) return with_plain_cache(device);
  pinwatch_cache* cache = nullptr;
  check(open_cache(&cache), "opening the cache");
  return with_pinwatch(device, cache);
}

int run(bool plain) {
#ifdef LOOPBACK_HAS_VERBS
  if (const auto verbs = loopback::Verbs::open()) {
    return run_on(*verbs, plain, [&](pinwatch_cache** cache) {
      return pinwatch_cache_open_verbs(verbs->domain(), nullptr, cache);
    });
  }
#endif
#ifdef LOOPBACK_HAS_IO_URING
  try {
    loopback::IoUring ring;
    return run_on(ring, plain, [&](pinwatch_cache** cache) {
      return pinwatch_cache_open_io_uring(ring.descriptor(), nullptr, cache);
    });
  } catch (const std::system_error& error) {
    throw std::runtime_error(std::string("there is no RDMA device, and io_uring fails: ") +
                             error.what());
  }
#else
  throw std::runtime_error("there is no RDMA device, and this build has no io_uring");
#endif
}

}  // namespace

int main(int argc, char** argv) {
  const std::string_view mode = argc == 2 ? argv[1] : "";
  if (mode != "plain" && mode != "pinwatch") {
    std::fputs("usage: stale-demo plain|pinwatch\n", stderr);
    return 2;
  }
  try {
    const int wrong = run(mode == "plain");
    std::printf("  %d of 3 messages arrived wrong\n", wrong);
    return wrong == 0 ? 0 : 1;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "stale-demo: %s\n", error.what());
    return 2;
  }
}
