// A plugin that uses UCX, for test_renamed_ucx.py. Returns how many of its lookups went wrong.
#include "tests/support/ucx_cache.h"

extern "C" [[gnu::visibility("default")]] int count_wrong_lookups() {
  using namespace pinwatch::test;  // NOLINT(google-build-using-namespace)
  Ucx cache;
  const Pages pages(1);
  int wrong = 0;
  for (int round = 0; round < 50; ++round) {
    wrong += cache.hits(pages.at(), kPage) ? 1 : 0;
    wrong += cache.hits(pages.at(), kPage) ? 0 : 1;
    madvise(pages.at(), kPage, MADV_DONTNEED);
  }
  return wrong;
}
