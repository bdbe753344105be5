// A program for the tool. It frees GPU memory that is still registered, in three ways.
#include "tests/gpu/driver.h"
#include "tests/support/pinning_verbs.h"

using namespace pinwatch::test;  // NOLINT(google-build-using-namespace)

// The real runtime cannot run on the fake driver. These stand for one that is linked in.
extern "C" {
int runtime_internal(void* address) { return cuda::call("cuMemFree_v2", address); }
int cudaFree(void* address) { return runtime_internal(address); }
int cuMemUnmap(void* address, size_t bytes);
}

int main() try {
  constexpr size_t kBytes = 2 << 20;
  cuda::run("cuInit", 0);
  cuda::get("cuCtxCreate_v2", 0, 1);
  ibv_pd* const domain = pinning_verbs::open_domain();
  pinning_verbs::use_gpu();

  void* buffer = cuda::get<void*>("cuMemAlloc_v2", kBytes);
  ibv_mr* region = (ibv_reg_mr)(domain, buffer, kBytes, IBV_ACCESS_LOCAL_WRITE);  // mark: register
  cudaFree(buffer);                                                               // mark: free
  ibv_dereg_mr(region);

  buffer = cuda::get<void*>("cuMemAlloc_v2", kBytes);
  region = (ibv_reg_mr)(domain, buffer, kBytes, IBV_ACCESS_REMOTE_READ);
  cudaFree(buffer);  // mark: revoke
  ibv_dereg_mr(region);

  const cuda::AllocationProperties properties;
  buffer = cuda::get<void*>("cuMemAddressReserve", kBytes, 0, 0, 0);
  cuda::run("cuMemMap", buffer, kBytes, 0, cuda::get("cuMemCreate", kBytes, &properties, 0), 0);
  const int dmabuf = cuda::get<int>("cuMemGetHandleForAddressRange", buffer, kBytes, 1, 0);
  region = pinning_verbs::register_dmabuf(domain, 0, kBytes, 0, dmabuf, 0);
  cuMemUnmap(buffer, kBytes);  // mark: unmap
  return ibv_dereg_mr(region);
} catch (const std::exception&) {
  return 1;
}
