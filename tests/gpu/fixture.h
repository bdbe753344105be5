// Each test on a GPU has a process of its own, and leaves what it allocated to the exit.
#pragma once

#include <gtest/gtest.h>

#include "tests/gpu/driver.h"
#include "tests/gpu/fake/controls.h"
#include "tests/support/memory.h"
#include "tools/selftest/gpu/memory.h"

namespace pinwatch::test::cuda {

class Gpu : public testing::Test {
 protected:
  void SetUp() override {
    if (!has_gpu()) GTEST_SKIP() << "needs NVIDIA's driver and a GPU";
    use_primary_context();
  }
};

#define SKIP_ON_THE_FAKE(why) \
  if (fake_cuda::controls() != nullptr) GTEST_SKIP() << "needs the real driver: the fake " why

inline size_t free_bytes() {
  size_t total = 0;
  return get("cuMemGetInfo_v2", &total);
}

}  // namespace pinwatch::test::cuda
