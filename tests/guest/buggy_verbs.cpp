// A plain libibverbs program with the bug that its argument names, or with none.
#include <sys/mman.h>

#include <cstdio>

#include "examples/loopback/verbs.h"

namespace {

void send_by_request(ibv_qp* pair, ibv_sge from) {
  ibv_send_wr send{};
  send.sg_list = &from;
  send.num_sge = 1;
  send.opcode = IBV_WR_SEND;
  ibv_send_wr* refused = nullptr;
  ibv_post_send(pair, &send, &refused);  // the stale_send line
}

void send_by_calls(ibv_qp* pair, ibv_sge from, bool as_list) {
  ibv_qp_to_qp_ex(pair);  // a program may ask as often as it likes
  ibv_qp_ex* extended = ibv_qp_to_qp_ex(pair);
  extended->wr_flags = 0;
  ibv_wr_start(extended);
  ibv_wr_send(extended);
  if (as_list) {
    ibv_wr_set_sge_list(extended, 1, &from);  // the stale_send_wr_list line
  } else {
    ibv_wr_set_sge(extended, from.lkey, from.addr, from.length);  // the stale_send_wr line
  }
  ibv_wr_complete(extended);
}

}  // namespace

int main(int argc, char** argv) try {
  constexpr size_t kPage = 4096;
  const std::string bug = argc > 1 ? argv[1] : "";
  const auto device = loopback::Verbs::open();
  const bool by_calls = bug.find("_wr") != std::string::npos;
  const loopback::Link link(device->domain(), 4, by_calls ? IBV_QP_EX_WITH_SEND : 0);
  void* buffer =
      mmap(nullptr, 2 * kPage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  const unsigned access = IBV_ACCESS_LOCAL_WRITE;
  ibv_mr* region = nullptr;
  for (int round = 0; round < (bug == "repeat" ? 20 : 1); ++round) {
    if (region != nullptr) ibv_dereg_mr(region);
    region = ibv_reg_mr(device->domain(), buffer, 2 * kPage, access);  // the registering line
  }
  const auto start = reinterpret_cast<uintptr_t>(buffer);
  ibv_sge to{start + (bug == "stale_receive" ? 0 : kPage), 8, region->lkey};
  ibv_sge from{start + (bug.starts_with("stale_send") ? 0 : kPage), 8, region->lkey};
  if (bug.starts_with("stale") || bug.starts_with("other_half")) {
    munmap(buffer, kPage);  // the unmapping line
  }

  ibv_recv_wr receive{0, nullptr, &to, 1};
  ibv_recv_wr* bad_receive = nullptr;
  ibv_post_recv(link.far.pair.get(), &receive, &bad_receive);  // the stale_receive line
  if (by_calls) {
    send_by_calls(link.near.pair.get(), from, bug.ends_with("_list"));
  } else {
    send_by_request(link.near.pair.get(), from);
  }
  ibv_wc completion{};
  while (ibv_poll_cq(link.far.completions.get(), 1, &completion) != 1) {
  }
  if (bug != "leak") ibv_dereg_mr(region);
  return completion.status == IBV_WC_SUCCESS ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 2;
}
