// A site at each place in a cache line, diverted while another thread runs it.
#include <unistd.h>

#include "hooks/stubs.h"
#include "tests/support/process.h"

namespace pinwatch::hooks {

// In place of the hooks. The kernel would refuse these calls.
long handle(const SystemCall& call) {
  return call.number == SYS_shmdt ? call.arguments[0] : forward(call);
}

namespace {

using namespace test;  // NOLINT(google-build-using-namespace)

#if defined(__x86_64__)
// mov $SYS_shmdt, %eax; syscall; ret
constexpr std::array<uint8_t, 8> kFunction{0xb8, SYS_shmdt, 0, 0, 0, 0x0f, 0x05, 0xc3};
constexpr size_t kAlignment = 1;
#else
// mov x8, SYS_shmdt; svc 0; ret
constexpr std::array<uint32_t, 3> kFunction{0xd2800008 | SYS_shmdt << 5, 0xd4000001, 0xd65f03c0};
constexpr size_t kAlignment = 4;
#endif

TEST(Sites, AThreadThatRunsOneMeetsTheOldCodeOrTheHook) {
  constexpr long kArgument = 12345;
  const Pages code(1);
  for (size_t round = 0; round < 256; ++round) {
    char* const place = code.at() + 64 + round * kAlignment % 64;
    must(mprotect(code.at(), kPage, kReadWrite) == 0, "mprotect");
    std::memset(code.at(), 0, kPage);
    std::memcpy(place, &kFunction, sizeof(kFunction));
    __builtin___clear_cache(place, place + sizeof(kFunction));
    must(mprotect(code.at(), kPage, PROT_READ | PROT_EXEC) == 0, "mprotect");
    std::atomic<long> result{0};
    std::thread caller([&] {
      while ((result = reinterpret_cast<long (*)(long)>(place)(kArgument)) == -EINVAL) {
      }
    });
    must(eventually([&] { return result != 0; }), "starting the thread");
    const Range function = Range::clamped(address_of(place), sizeof(kFunction));
    EXPECT_EQ(handler_of(function), nullptr);
    CodeWriter writer;
    ASSERT_TRUE(divert(function, Site::Shape::kFixedNumber, Calls::kAll, writer));
    must(eventually([&] { return result != -EINVAL; }), "waiting for a call to reach the hook");
    caller.join();
    ASSERT_EQ(result, kArgument) << round;
    EXPECT_EQ(handler_of(function), &first_handler());
  }
}

}  // namespace
}  // namespace pinwatch::hooks
