// When it is preloaded, the simulated libibverbs lists one InfiniBand device, sim0. The words in
// SIMULATED_CARD give that device, and the fake CUDA driver, their traits and faults.
#include <array>
#include <cstdlib>
#include <string_view>

#include "tests/gpu/fake/controls.h"
#include "tests/support/pinning_verbs.h"
#include "tests/support/strict_windows.h"

namespace pinwatch::test {
namespace {

bool has(std::string_view trait) {
  const char* const traits = std::getenv("SIMULATED_CARD");
  return traits != nullptr && std::string_view(traits).find(trait) != std::string_view::npos;
}

[[gnu::constructor]] void set_traits() {
  using pinning_verbs::Paging;
  strict_windows::Traits& traits = strict_windows::traits;
  traits.max_windows = has("no_windows") ? -1 : 1024;
  traits.port_is_down = has("port_down");
  traits.port_hangs = has("port_hangs");
  traits.keeps_old_keys = has("windows_keep_old_keys");
  if (has("bind_crashes")) traits.during_next_bind = std::abort;
  pinning_verbs::paging = Paging::kForOdp;
  if (has("no_odp")) pinning_verbs::paging = Paging::kNone;
  if (has("odp_pins")) pinning_verbs::paging = Paging::kOnlyClaimed;
  if (has("never_pins")) pinning_verbs::paging = Paging::kForAll;
  pinning_verbs::reuses_keys = has("reuses_keys");
  if (has("reads_gpu") || has("reuses_buffer_ids")) {
    dlopen("libcuda.so.1", RTLD_NOW);
    fake_cuda::controls()->keeps_all_buffer_ids = has("reuses_buffer_ids");
    fake_cuda::controls()->has_dmabuf = !has("no_dmabuf");
    pinning_verbs::use_gpu();
  }
}

}  // namespace
}  // namespace pinwatch::test

#pragma GCC visibility push(default)
extern "C" {

ibv_device** ibv_get_device_list(int* count) {
  static ibv_device card{};
  static std::array<ibv_device*, 2> list{&card, nullptr};
  *count = 1;
  return list.data();
}

void ibv_free_device_list(ibv_device** /*list*/) {}

const char* ibv_get_device_name(ibv_device* /*device*/) { return "sim0"; }

const char* ibv_wc_status_str(ibv_wc_status /*status*/) { return "an error of the simulated card"; }

// The header's inline function falls back to this one, which the device never makes it do.
int ibv_query_device(ibv_context* /*context*/, ibv_device_attr* /*attributes*/) {
  return EOPNOTSUPP;
}

}  // extern "C"
#pragma GCC visibility pop
