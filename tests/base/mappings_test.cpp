#include "base/linux/mappings.h"

#include <gtest/gtest.h>
#include <sys/shm.h>
#include <unistd.h>

#include "tests/support/memory.h"
#include "tests/support/seccomp.h"

namespace pinwatch::test {
namespace {

// The parameter says whether the kernel refuses PROCMAP_QUERY. That lasts, so ctest gives each test
// a process.
class Mappings : public testing::TestWithParam<bool> {
 protected:
  void SetUp() override {
    if (GetParam()) refuse_mapping_queries();
  }

  static Mapping at(const void* address) {
    Mapping mapping;
    EXPECT_EQ(MappingReader().find(address_of(address), mapping), 0);
    return mapping;
  }
};

TEST_P(Mappings, GiveBoundsAndPermissions) {
  const Pages pages(3);
  ASSERT_EQ(mprotect(pages.at(2), kPage, PROT_READ), 0);
  const Mapping first = at(pages.at(1));
  EXPECT_EQ(first.range, Range::clamped(pages.range().start, 2 * kPage));
  EXPECT_TRUE(first.readable && first.writable && !first.shared);
  EXPECT_EQ(first.backing, Backing::kAnonymous);
  EXPECT_FALSE(at(pages.at(2)).writable);
}

TEST_P(Mappings, GiveTheNextOneAfterAHoleAndNoneAtTheTop) {
  const Pages pages(2);
  munmap(pages.at(0), kPage);
  EXPECT_EQ(at(pages.at(0)).range.start, address_of(pages.at(1)));
  Mapping none;
  EXPECT_EQ(MappingReader().find(UINTPTR_MAX - kPage, none), -ENOENT);
}

TEST_P(Mappings, TellTheKindsOfBackingApart) {
  EXPECT_EQ(at(Pages(1, MAP_SHARED | MAP_ANONYMOUS).at()).backing, Backing::kSharedAnonymous);

  const Descriptor file(memfd_create(std::string(200, 'x').insert(3, " \n").c_str(), 0));
  ASSERT_EQ(ftruncate(file.get(), static_cast<off_t>(2 * kPage)), 0);
  const Pages of_file(2, MAP_SHARED, file.get());
  munmap(of_file.at(0), kPage);
  const Mapping mapping = at(of_file.at(1));
  EXPECT_EQ(mapping.backing, Backing::kFile);
  EXPECT_EQ(mapping.inode, inode_of(file.get()));
  EXPECT_EQ(mapping.offset, kPage);

  const int segment = shmget(IPC_PRIVATE, kPage, 0600);
  void* attached = shmat(segment, nullptr, 0);
  shmctl(segment, IPC_RMID, nullptr);
  EXPECT_EQ(at(attached).backing, Backing::kSystemV);
  shmdt(attached);

  EXPECT_EQ(at(pointer_to(getauxval(AT_SYSINFO_EHDR))).backing, Backing::kDevice);
}

INSTANTIATE_TEST_SUITE_P(, Mappings, testing::Bool(),
                         [](const auto& test) { return test.index == 0 ? "Best" : "Text"; });

}  // namespace
}  // namespace pinwatch::test
