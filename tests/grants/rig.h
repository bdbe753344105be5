// A cache and a pool on a fabric, used as a middleware would use them.
#pragma once

#include <poll.h>

#include "tests/grants/strict_device.h"
#include "tests/support/fake_device.h"
#include "tests/support/process.h"

namespace pinwatch::test {

class Rig : public testing::Test {
 protected:
  void TearDown() override {
    if (pool != nullptr) {
      drain();
      EXPECT_EQ(pinwatch_forget_qp(pool, fabric->pair()), 0);
      EXPECT_EQ(pinwatch_pool_close(pool), 0);
    }
    EXPECT_EQ(cache != nullptr ? pinwatch_cache_close(cache) : 0, 0);
  }

  StrictDevice& simulate(StrictDevice::Traits traits = {}) {
    fabric = std::make_unique<StrictDevice>(traits);
    return static_cast<StrictDevice&>(*fabric);
  }

  void open_cache() {
    errno = -fabric->open_cache(cache_options, &cache);
    must(errno == 0, "opening the cache");
  }

  void open() {
    open_cache();
    options.size = sizeof(options);
    options.backend = fabric->window_backend();
    errno = -pinwatch_pool_open(cache, &options, &pool);
    must(errno == 0, "pinwatch_pool_open");
  }

  pinwatch_grant_request request_for(void* address, size_t length = 8) {
    return {sizeof(pinwatch_grant_request),
            address,
            length,
            PINWATCH_REMOTE_WRITE,
            0,
            fabric->pair(),
            0,
            0};
  }

  void post(const pinwatch_chain& chain) {
    ibv_send_wr* refused = nullptr;
    must(chain.first == nullptr || fabric->post(chain.first, &refused) == 0, "posting a chain");
    if (chain.count != 0) ++outstanding;
  }

  // Shows the pool one completion, and returns what it said.
  int next_completion() {
    must(eventually([&] { return fabric->poll(last_completion); }), "waiting for a completion");
    const int result = pinwatch_completed(pool, &last_completion);
    if (result != 0 && (last_completion.wr_id & 1) != 0) --outstanding;
    return result;
  }

  // Returns whether every chain succeeded.
  bool drain() {
    bool succeeded = true;
    while (outstanding != 0) succeeded &= next_completion() >= 0;
    return succeeded;
  }

  pinwatch_granted grant(const pinwatch_grant_request& request) {
    pinwatch_granted granted;
    errno = -pinwatch_grant(pool, &request, &granted);
    must(errno == 0, "pinwatch_grant");
    post(granted.chain);
    must(drain(), "the bind");
    return granted;
  }
  pinwatch_granted grant(void* address, size_t length = 8) {
    return grant(request_for(address, length));
  }

  int try_grant(const pinwatch_grant_request& request) {
    pinwatch_granted granted;
    const int error = pinwatch_grant(pool, &request, &granted);
    post(granted.chain);
    drain();
    return error != 0 ? error : pinwatch_revoke(pool, granted.id);
  }

  void fence_by_completion(uint64_t id) {
    pinwatch_chain chain;
    ASSERT_GT(pinwatch_begin_fence(pool, fabric->pair(), id, &chain), 0);
    post(chain);
    ASSERT_TRUE(drain());
  }

  void reconnect() {
    EXPECT_EQ(pool != nullptr ? pinwatch_forget_qp(pool, fabric->pair()) : 0, 0);
    fabric->reconnect();
  }

  testing::AssertionResult works(char* target, uint32_t rkey) {
    const std::string text = std::to_string(10000000 + ++writes);
    const ibv_wc_status status = fabric->peer_writes(target, rkey, text);
    return testing::AssertionResult(status == IBV_WC_SUCCESS && text == std::string_view(target, 8))
           << ibv_wc_status_str(status);
  }

  testing::AssertionResult is_refused(char* target, uint32_t rkey) {
    const std::string before(target, 8);
    const ibv_wc_status status = fabric->peer_writes(target, rkey, "intruder");
    return testing::AssertionResult(status == IBV_WC_REM_ACCESS_ERR &&
                                    before == std::string_view(target, 8))
           << ibv_wc_status_str(status);
  }

  pinwatch_pool_counters counts() {
    pinwatch_pool_counters counters{};
    counters.size = sizeof(counters);
    EXPECT_EQ(pinwatch_pool_stats(pool, &counters), 0);
    return counters;
  }

  int state_of(const pinwatch_granted& granted) { return pinwatch_grant_state(pool, granted.id); }

  bool has_event(int milliseconds = 0) {
    pollfd bell{pinwatch_pool_fd(pool), POLLIN, 0};
    return poll(&bell, 1, milliseconds) == 1;
  }

  pinwatch_pool_event next_event() {
    pinwatch_pool_event event{};
    must(has_event(30000) && pinwatch_pool_read(pool, &event, 1) == 1, "waiting for an event");
    return event;
  }

  Pages pages{8};
  std::unique_ptr<Fabric> fabric;
  pinwatch_cache_options cache_options = default_options();
  pinwatch_pool_options options{};
  pinwatch_cache* cache = nullptr;
  pinwatch_pool* pool = nullptr;
  ibv_wc last_completion{};
  int outstanding = 0;
  int writes = 0;
};

struct Setting {
  bool real;
  pinwatch_method method;
};

// For what holds on every device and with every method.
class Everywhere : public Rig, public testing::WithParamInterface<Setting> {
 protected:
  void SetUp() override {
    if (GetParam().real) {
      fabric = soft_roce();
      if (fabric == nullptr) GTEST_SKIP() << "no RDMA device; the guest tests run this";
    } else {
      simulate();
    }
    options.method = GetParam().method;
  }

  static bool has_windows() { return GetParam().method != PINWATCH_METHOD_REGISTRATION; }
};

inline std::string name_of(const testing::TestParamInfo<Setting>& setting) {
  return std::array{"Best", "Type2", "Type1", "Registration"}.at(setting.param.method);
}

#define ON_EVERY_DEVICE(suite, ...)                                                    \
  INSTANTIATE_TEST_SUITE_P(Simulated, suite, settings(false, {__VA_ARGS__}), name_of); \
  INSTANTIATE_TEST_SUITE_P(SoftRoce, suite, settings(true, {__VA_ARGS__}), name_of)

inline auto settings(bool real, std::initializer_list<pinwatch_method> methods) {
  std::vector<Setting> all;
  for (const pinwatch_method method : methods) all.push_back({real, method});
  return testing::ValuesIn(all);
}

}  // namespace pinwatch::test
