#pragma once

#include <functional>
#include <memory>
#include <pinwatch/pinwatch.hpp>

#include "examples/loopback/loopback.h"
#ifdef LOOPBACK_HAS_IO_URING
#include "examples/loopback/io_uring.h"
#endif
#ifdef LOOPBACK_HAS_VERBS
#include "examples/loopback/verbs.h"
#endif

namespace pinwatch::selftest {

// A device that pins real pages, for registrations with pinwatch and without it.
struct Subject {
  std::shared_ptr<loopback::Device> plain;
  std::shared_ptr<loopback::Device> cached;  // it takes the keys of the cache
  std::function<Cache(const pinwatch_cache_options&)> open_cache;
};

#ifdef LOOPBACK_HAS_IO_URING
// A cache owns the buffer table of its ring, so there are two.
inline Subject open_io_uring() {
  const auto ring = std::make_shared<loopback::IoUring>();
  return {std::make_shared<loopback::IoUring>(), ring,
          [ring](const pinwatch_cache_options& options) {
            return Cache::over_io_uring(ring->descriptor(), options);
          }};
}
#endif

#ifdef LOOPBACK_HAS_VERBS
inline Subject subject_of(const std::shared_ptr<loopback::Verbs>& device) {
  return {device, device, [device](const pinwatch_cache_options& options) {
            return Cache(device->domain(), options);
          }};
}
#endif

}  // namespace pinwatch::selftest
