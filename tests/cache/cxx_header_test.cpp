#include <pinwatch/pinwatch.hpp>

#include "tests/support/fake_device.h"
#include "tests/support/process.h"

namespace pinwatch::test {
namespace {

template <class T>
constexpr bool kIsMoveOnly =
    !std::is_copy_constructible_v<T> && !std::is_copy_assignable_v<T> &&
    std::is_nothrow_move_constructible_v<T> && std::is_nothrow_move_assignable_v<T>;
static_assert(kIsMoveOnly<v1::Lease> && kIsMoveOnly<v1::Cache> && kIsMoveOnly<v1::Watch>);
static_assert(sizeof(v1::Lease) == sizeof(pinwatch_lease) && sizeof(v1::Cache) == sizeof(void*));

TEST(CxxHeader, ALeaseIsReleasedOnceWhereverItMoves) {
  FakeDevice device;
  const Pages pages(2);
  v1::Cache cache(device.backend());
  v1::Lease lease = cache.acquire(std::span(pages.at(0), 8));
  EXPECT_EQ(lease.bytes().data(), static_cast<void*>(pages.at(0)));
  v1::Lease other = cache.acquire(std::span<const char>(pages.at(1), 8), PINWATCH_LOCAL_WRITE);
  const uint32_t kept = lease->lkey;
  other = std::move(lease);
  cache.flush();
  EXPECT_EQ(device.live(), 1U);
  EXPECT_TRUE(device.is_live(kept));
  EXPECT_THROW(cache.close(), std::system_error);
  other.release();
  EXPECT_FALSE(other);
  cache.close();
  EXPECT_EQ(device.live(), 0U);
}

TEST(CxxHeader, AFailureThrowsOrIsReturned) {
  FakeDevice device;
  v1::Cache cache(device.backend());
  const Pages pages(1);
  munmap(pages.at(), kPage);
  EXPECT_THROW(static_cast<void>(cache.acquire(std::span(pages.at(), 1))), std::system_error);
  std::error_code error;
  EXPECT_FALSE(cache.try_acquire(std::span(pages.at(), 1), 0, error));
  EXPECT_EQ(error, std::errc::bad_address);
}

TEST(CxxHeader, AWatchEndsWithItsOwner) {
  SKIP_WITHOUT(PINWATCH_HAS_KERNEL);
  v1::Notifier notifier;
  const Pages pages(2);
  v1::Watch watch = notifier.watch(std::span(pages.at(0), kPage), 1);
  watch = notifier.watch(std::span(pages.at(1), kPage), 2);
  EXPECT_TRUE(watch.valid());
  munmap(pages.at(), pages.bytes());
  EXPECT_FALSE(watch.valid());
  std::array<pinwatch_event, 4> events{};
  ASSERT_EQ(notifier.read(events).size(), 1U);
  EXPECT_EQ(events[0].cookie, 2U);
}

}  // namespace
}  // namespace pinwatch::test
