// When GPU memory is cached, in a process that starts without PINWATCH_GPU.
#include "tests/gpu/card.h"
#include "tests/support/notifier.h"
#include "tests/support/process.h"

namespace pinwatch::test::cuda {
namespace {

bool is_cached(GpuCache& cache, Address address) {
  return cache.key(address) == cache.key(address);
}

Address start_and_allocate() {
  must(has_gpu(), "cuInit");
  use_primary_context();
  return allocate();
}

TEST(OptIn, WithoutItNothingChangesAndTheDriverIsNotCalled) {
  const Address address = start_and_allocate();
  FakeCache cache;
  const auto calls = fake_cuda::controls()->calls_of_this_thread;
  const uint64_t before = calls();
  EXPECT_EQ(Lease(cache, pointer_to(address), 4)->kind, PINWATCH_KIND_UNCACHED);
  EXPECT_EQ(pinwatch_watch(Notifier(), pointer_to(address), 4, 1), -EOPNOTSUPP);
  EXPECT_EQ(calls(), before);
  EXPECT_EQ(pinwatch_features() & (PINWATCH_HAS_GPU | PINWATCH_HAS_GPU_HOOKS), 0);
  Dl_info owner{};
  dladdr(dlsym(driver(), "cuMemFree_v2"), &owner);
  EXPECT_EQ(owner.dli_sname, std::string("cuMemFree_v2"));
}

TEST(OptIn, ACachesFlagHoldsForThatCacheAlone) {
  GpuCache with;
  GpuCache without(default_options());
  const Address address = start_and_allocate();
  EXPECT_TRUE(is_cached(with, address));
  EXPECT_FALSE(is_cached(without, address));
  EXPECT_TRUE(is_intercepted());
}

TEST(OptIn, AFunctionThatWasLookedUpBeforeCountsAsABypass) {
  const Address address = start_and_allocate();
  const auto free_it = reinterpret_cast<int (*)(Address)>(dlsym(driver(), "cuMemFree_v2"));
  GpuCache cache;
  EXPECT_TRUE(is_cached(cache, address));
  EXPECT_FALSE(is_intercepted());
  free_it(address);
  write_word(allocate(), 2);
  EXPECT_EQ(cache.send(address), 2U);
}

TEST(OptIn, TheVariableHoldsForEveryCacheThatHasNoCoveringRegions) {
  setenv("PINWATCH_GPU", "cuda", 1);
  setenv("PINWATCH_MAX_GPU", "3G", 1);
  const Address address = start_and_allocate();
  pinwatch_cache_options options = default_options();
  GpuCache plain(options);
  EXPECT_TRUE(is_cached(plain, address));
  EXPECT_EQ(plain.stats().max_gpu_bytes, 3072 * kMiB);
  options.odp = PINWATCH_ODP_COVER;
  GpuCache covering(options);
  EXPECT_FALSE(is_cached(covering, address));
  options.flags = PINWATCH_CACHE_CUDA;
  EXPECT_THROW(GpuCache{options}, std::system_error);
}

TEST(OptIn, ABadValueIsRefused) {
  for (const char* name : {"PINWATCH_GPU", "PINWATCH_MAX_GPU"}) {
    in_child([&] {
      setenv(name, "rocm", 1);
      testing::internal::CaptureStderr();
      EXPECT_EQ(pinwatch_features(), -EINVAL);
      EXPECT_NE(testing::internal::GetCapturedStderr().find(name), std::string::npos);
    });
  }
}

TEST(OptIn, AProgramWithoutCudaLoadsNothingAndFindsNoFunctionOfIt) {
  const auto objects = [] {
    unsigned long long loads = 0;
    dl_iterate_phdr(
        [](dl_phdr_info* info, size_t, void* count) {
          return *static_cast<unsigned long long*>(count) = info->dlpi_adds, 1;
        },
        &loads);
    return loads;
  };
  const auto before = objects();
  setenv("PINWATCH_GPU", "cuda", 1);
  const Pages pages(2);
  must(mprotect(pages.at(1), kPage, PROT_NONE) == 0, "mprotect");
  FakeCache cache;
  EXPECT_EQ(cache.key(pages.at()), cache.key(pages.at()));
  EXPECT_NE(cache.key(pages.at(1)), cache.key(pages.at(1)));
  EXPECT_EQ(dlsym(RTLD_DEFAULT, "cuMemFree_v2"), nullptr);
  EXPECT_NE(dlerror(), nullptr);
  EXPECT_EQ(objects(), before);
  EXPECT_NE(driver(), nullptr) << "it would have been found";
}

}  // namespace
}  // namespace pinwatch::test::cuda
