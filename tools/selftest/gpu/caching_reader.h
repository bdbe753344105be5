#pragma once

#include <memory>
#include <pinwatch/pinwatch.hpp>

#include "tools/selftest/gpu/reader.h"

namespace pinwatch::selftest::cuda {

// A reader of GPU memory over which the selftest can open a cache.
class CachingReader : public Reader {
 public:
  virtual Cache open_cache() = 0;
};

inline pinwatch_cache_options cache_options() {
  pinwatch_cache_options options = Cache::defaults();
  options.flags = PINWATCH_CACHE_CUDA;
  return options;
}

// For a GPU that no RDMA device can read. It sees only the memory of cuMemMap, through an alias.
std::unique_ptr<CachingReader> open_stand_in();

}  // namespace pinwatch::selftest::cuda
