#pragma once

#include <gtest/gtest.h>

#include "examples/loopback/verbs.h"

namespace pinwatch::test {

constexpr unsigned kLocal = IBV_ACCESS_LOCAL_WRITE;
constexpr unsigned kRemote = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;

class DeviceTest : public testing::Test {
 protected:
  void SetUp() override {
    if (device == nullptr) GTEST_SKIP() << "no RDMA device; the guest tests run this on Soft-RoCE";
  }

  std::unique_ptr<loopback::Verbs> device = loopback::Verbs::open();
};

}  // namespace pinwatch::test
