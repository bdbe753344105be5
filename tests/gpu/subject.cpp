// A program for the tool. It frees GPU memory that is still registered, in three ways. With an
// argument it does so while a send is in flight, and sends again after the next free.
#include "tests/gpu/driver.h"
#include "tests/support/pinning_verbs.h"

using namespace pinwatch::test;  // NOLINT(google-build-using-namespace)

// The real runtime cannot run on the fake driver. These stand for one that is linked in.
extern "C" {
int runtime_internal(void* address) { return cuda::call("cuMemFree_v2", address); }
int cudaFree(void* address) { return runtime_internal(address); }
int cuMemUnmap(void* address, size_t bytes);
}

// No send ever completes.
static void send_from(ibv_qp* pair, void* buffer, const ibv_mr& region) {
  if (pair == nullptr) return;
  ibv_sge piece{reinterpret_cast<uintptr_t>(buffer), 64, region.lkey};
  ibv_send_wr request{};
  request.sg_list = &piece;
  request.num_sge = 1;
  request.opcode = IBV_WR_SEND;
  ibv_send_wr* refused = nullptr;
  ibv_post_send(pair, &request, &refused);
}

static ibv_qp* open_pair(ibv_pd* domain) {
  domain->context->ops.post_send = [](ibv_qp*, ibv_send_wr*, ibv_send_wr**) { return 0; };
  ibv_qp_init_attr shape{};
  shape.send_cq = shape.recv_cq = ibv_create_cq(domain->context, 16, nullptr, nullptr, 0);
  shape.qp_type = IBV_QPT_RC;
  shape.cap = {16, 16, 1, 1, 0};
  return ibv_create_qp(domain, &shape);
}

int main(int words, char** /*arguments*/) try {
  constexpr size_t kBytes = 2 << 20;
  cuda::run("cuInit", 0);
  cuda::get("cuCtxCreate_v2", 0, 1);
  ibv_pd* const domain = pinning_verbs::open_domain();
  pinning_verbs::use_gpu();
  ibv_qp* const pair = words > 1 ? open_pair(domain) : nullptr;

  void* buffer = cuda::get<void*>("cuMemAlloc_v2", kBytes);
  ibv_mr* region = (ibv_reg_mr)(domain, buffer, kBytes, IBV_ACCESS_LOCAL_WRITE);  // mark: register
  send_from(pair, buffer, *region);
  cudaFree(buffer);  // mark: free
  ibv_dereg_mr(region);

  buffer = cuda::get<void*>("cuMemAlloc_v2", kBytes);
  region = (ibv_reg_mr)(domain, buffer, kBytes, IBV_ACCESS_REMOTE_READ);
  cudaFree(buffer);  // mark: revoke
  send_from(pair, buffer, *region);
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
