// The assumptions that the selftest checks, each in a process of its own.
#include "tools/selftest/gpu/assumptions.h"

#include "tests/gpu/fixture.h"

namespace pinwatch::test::cuda {
namespace {

class Assumed : public Gpu, public testing::WithParamInterface<Assumption> {};

TEST_P(Assumed, Holds) try { GetParam().check(); } catch (const selftest::CannotRun& reason) {
  if (fake_cuda::controls() != nullptr) FAIL() << reason.what();
  GTEST_SKIP() << reason.what();
}

INSTANTIATE_TEST_SUITE_P(Driver, Assumed,
                         testing::ValuesIn(assumptions().begin(), assumptions().end()),
                         [](const auto& test) { return test.param.name; });

}  // namespace
}  // namespace pinwatch::test::cuda
