// How programs and cudart reach the driver's functions.

#include "base/loader/loader.h"
#include "tests/gpu/fixture.h"
#include "tests/gpu/interposer.h"

namespace pinwatch::test::cuda {
namespace {

using LookUp = Gpu;

// The first version of cuGetProcAddress, which the interposer leaves alone.
void* look_up(const char* name, int version, uint64_t flags = 0) {
  void* function = nullptr;
  run("cuGetProcAddress", name, &function, version, flags);
  return function;
}

TEST_F(LookUp, GivesTheExportedFunctionOfThatVersionAndStream) {
  EXPECT_EQ(look_up("cuMemFree", 3020), dlsym(driver(), "cuMemFree_v2"));
  EXPECT_EQ(look_up("cuMemUnmap", 12000), dlsym(driver(), "cuMemUnmap"));
  EXPECT_EQ(look_up("cuMemFreeAsync", 12000), dlsym(driver(), "cuMemFreeAsync"));
  EXPECT_EQ(look_up("cuMemFreeAsync", 12000, kPerThreadStream),
            dlsym(driver(), "cuMemFreeAsync_ptsz"));
  EXPECT_EQ(look_up("cuDevicePrimaryCtxReset", 7000), dlsym(driver(), "cuDevicePrimaryCtxReset"));
  EXPECT_EQ(look_up("cuDevicePrimaryCtxReset", 11000),
            dlsym(driver(), "cuDevicePrimaryCtxReset_v2"));
}

TEST_F(LookUp, TheDriversFileIsNamedLibcuda) {
  Dl_info info{};
  ASSERT_NE(dladdr(look_up("cuMemFree", 3020), &info), 0);
  EXPECT_TRUE(file_name_in(info.dli_fname).starts_with("libcuda.so")) << info.dli_fname;
}

// This program exports a function of that name.
TEST_F(LookUp, PassesByAnInterposedSymbol) {
  ASSERT_NE(dlsym(RTLD_DEFAULT, "cuMemFree_v2"), nullptr);
  EXPECT_NE(look_up("cuMemFree", 3020), dlsym(RTLD_DEFAULT, "cuMemFree_v2"));
}

class Cudart : public Gpu {
 protected:
  void SetUp() override {
    Gpu::SetUp();
    if (IsSkipped()) return;
    SKIP_ON_THE_FAKE("lacks the undocumented tables that cudart starts with");
    library_ = dlopen("libcudart.so", RTLD_NOW);
    if (!library_) GTEST_SKIP() << "needs libcudart.so on the library path";
  }

  template <class... Arguments>
  void runtime(const char* name, Arguments... arguments) {
    ASSERT_EQ(call_in(library_, name, arguments...), kSuccess) << name;
  }

  void* library_ = nullptr;
  Address address_ = 0;
};

TEST_F(Cudart, FreeIsIntercepted) {
  runtime("cudaMalloc", &address_, kBlock);
  runtime("cudaFree", address_);
  EXPECT_EQ(intercepted_calls("cuMemFree"), 1);
}

TEST_F(Cudart, FreeHostIsIntercepted) {
  runtime("cudaMallocHost", &address_, kBlock);
  runtime("cudaFreeHost", address_);
  EXPECT_EQ(intercepted_calls("cuMemFreeHost"), 1);
}

TEST_F(Cudart, AsynchronousFreeIsInterceptedOnBothDefaultStreams) {
  for (const char* name : {"cudaFreeAsync", "cudaFreeAsync_ptsz"}) {
    runtime("cudaMallocAsync", &address_, kBlock, 0);
    runtime(name, address_, 0);
  }
  EXPECT_EQ(intercepted_calls("cuMemFreeAsync"), 2);
}

TEST_F(Cudart, ResetIsInterceptedAndFreesNothingByName) {
  runtime("cudaMalloc", &address_, kBlock);
  runtime("cudaDeviceReset");
  EXPECT_EQ(buffer_id(address_), kNoBuffer);
  EXPECT_EQ(intercepted_calls("cuDevicePrimaryCtxReset"), 1);
  EXPECT_EQ(intercepted_calls("cuMemFree"), 0);
}

TEST_F(Cudart, AnEntryPointThatItHandsOutIsIntercepted) {
  int (*unmap)(Address, size_t) = nullptr;
  runtime("cudaGetDriverEntryPointByVersion", "cuMemUnmap", &unmap, 12000, 0, 0);
  EXPECT_EQ(unmap(map_blocks(1), kBlock), kSuccess);
  EXPECT_EQ(intercepted_calls("cuMemUnmap"), 1);
}

}  // namespace
}  // namespace pinwatch::test::cuda

extern "C" [[gnu::visibility("default")]] int cuMemFree_v2(uint64_t /*address*/) { abort(); }
