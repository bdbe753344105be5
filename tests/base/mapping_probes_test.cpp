#include "base/linux/mapping_probes.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include "tests/support/memory.h"

namespace pinwatch::test {
namespace {

using mapping_probes::anonymous_mapping_around;
using mapping_probes::mapping_around;

class MappingProbes : public testing::Test {
 protected:
  void SetUp() override { mapping_probes::self_test(); }

  static Range page_at(const void* address) {
    return Range::clamped(address_of(address), 1).pages();
  }
};

TEST_F(MappingProbes, FindBothEndsFromEachPageAndChangeNothing) {
  for (const size_t count : {1U, 2U, 9U, 70U, 600U}) {
    const Pages pages(count + 1);
    munmap(pages.at(count), kPage);  // there is room to grow
    const Range whole = Range::clamped(pages.range().start, count * kPage);
    for (size_t page = 0; page < count; ++page) {
      ASSERT_EQ(mapping_around(page_at(pages.at(page))), whole) << page << " of " << count;
    }
    EXPECT_EQ(anonymous_mapping_around(whole).value_or(Mapping{}).range, whole);
    EXPECT_FALSE(is_mapped(pages.at(count)));
  }
}

TEST_F(MappingProbes, GiveNoAnswerForHolesSeveralMappingsOrTheStack) {
  const Pages pages(4);
  mprotect(pages.at(1), kPage, PROT_READ);
  munmap(pages.at(3), kPage);
  EXPECT_FALSE(mapping_around(Range::clamped(pages.range().start, 2 * kPage)));
  EXPECT_FALSE(mapping_around(page_at(pages.at(3))));
  EXPECT_FALSE(mapping_around(page_at(__builtin_frame_address(0))));
}

TEST_F(MappingProbes, TakeNothingElseForAnonymousMemory) {
  const Descriptor file(memfd_create("test", 0));
  ASSERT_EQ(ftruncate(file.get(), static_cast<off_t>(kPage)), 0);
  for (const int flags : {MAP_SHARED, MAP_PRIVATE, MAP_SHARED | MAP_ANONYMOUS}) {
    const Pages pages(1, flags, (flags & MAP_ANONYMOUS) != 0 ? -1 : file.get());
    *pages.at() = 1;
    EXPECT_EQ(mapping_around(pages.range()), pages.range());
    EXPECT_FALSE(anonymous_mapping_around(pages.range())) << flags;
  }
  for (const int protection : {PROT_READ, PROT_NONE}) {
    const Pages pages(3);
    mprotect(pages.at(1), kPage, protection);
    EXPECT_FALSE(anonymous_mapping_around(page_at(pages.at(1)))) << protection;
  }
}

TEST_F(MappingProbes, TakeNoSharedFileForAnonymousWhileItsEndKeepsMoving) {
  const Descriptor file(memfd_create("test", 0));
  ASSERT_EQ(ftruncate(file.get(), static_cast<off_t>(2 * kPage)), 0);
  const Pages pages(2, MAP_SHARED, file.get());
  const std::jthread other([&](const std::stop_token& stop) {
    for (int step = 0; !stop.stop_requested(); ++step) {
      mprotect(pages.at(1), kPage, step % 2 == 0 ? PROT_READ : kReadWrite);
    }
  });
  for (int round = 0; round < 2000; ++round) {
    ASSERT_FALSE(anonymous_mapping_around(page_at(pages.at())));
  }
}

}  // namespace
}  // namespace pinwatch::test
