// What the tool adds to a call. Run it alone and under the tool, and compare. It prints the median
// of five rounds, in nanoseconds for each call.
#include <malloc.h>

#include <algorithm>
#include <array>
#include <cstdio>

#include "tests/support/memory.h"
#include "tests/support/pinning_verbs.h"

namespace pinwatch::test {
namespace {

template <class Call>
void measure(const char* name, int calls, Call call) {
  std::array<sys::Nanos, 5> times{};
  for (sys::Nanos& time : times) {
    time = -sys::now();
    for (int done = 0; done < calls; ++done) call();
    time += sys::now();
  }
  std::ranges::sort(times);
  std::printf("%10ld  %s\n", times[2] / calls, name);
}

// Its post and poll do nothing, so all their time is pinwatch's.
void measure_verbs() {
  ibv_pd* domain = pinning_verbs::open_domain();
  ibv_context_ops& calls = domain->context->ops;
  calls.post_send = [](ibv_qp*, ibv_send_wr*, ibv_send_wr**) { return 0; };
  calls.poll_cq = [](ibv_cq*, int, ibv_wc* completion) { return *completion = {}, 1; };
  ibv_cq* completions = ibv_create_cq(domain->context, 1, nullptr, nullptr, 0);
  ibv_qp_init_attr shape{nullptr, completions, completions, nullptr, {1, 1, 1, 1, 0}, IBV_QPT_RC,
                         1};
  ibv_qp* pair = ibv_create_qp(domain, &shape);
  char* buffer = map(nullptr, kPage);
  ibv_sge piece{address_of(buffer), 8, ibv_reg_mr(domain, buffer, kPage, 0)->lkey};
  ibv_send_wr request{};
  request.sg_list = &piece;
  request.num_sge = 1;
  measure("ibv_post_send and its completion", 200000, [&] {
    ibv_send_wr* refused = nullptr;
    ibv_wc completion{};
    must(ibv_post_send(pair, &request, &refused) == 0 &&
             ibv_poll_cq(completions, 1, &completion) == 1,
         "posting");
  });
  measure("ibv_reg_mr and ibv_dereg_mr of one page", 2000,
          [&] { ibv_dereg_mr(ibv_reg_mr(domain, buffer, kPage, 0)); });
  for (const size_t bytes : {kMiB, 64 * kKiB}) {
    measure(bytes == kMiB ? "malloc, register, free and deregister 1 MiB with remote write"
                          : "the same for 64 KiB",
            200, [&] {
              void* block = malloc(bytes);
              ibv_mr* region = ibv_reg_mr(domain, block, bytes,
                                          IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
              free(block);
              ibv_dereg_mr(region);
            });
  }
}

void measure_all() {
  mallopt(M_MMAP_THRESHOLD, kMiB / 2);
  measure("malloc and free of memory that was never registered", 5000000, [] { free(malloc(64)); });
  measure_verbs();
}

}  // namespace
}  // namespace pinwatch::test

int main() try { pinwatch::test::measure_all(); } catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 2;
}
