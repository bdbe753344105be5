// A simulated device that takes every liberty that Soft-RoCE does not, and refuses all that a real
// one may. It pins nothing, and reaches memory by its address.
//
// - A window's key goes on working after an invalidation or a close, until the next sync.
// - The lowest free index is used again at once, with the same low byte.
// - A window's bounds hold, and so does the limit on its binds.
// - A request is carried out only when the completion queue is polled.
#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <string>

#include "base/range.h"
#include "tests/grants/fabric.h"

namespace pinwatch::test {

class StrictDevice final : public Fabric {
 public:
  static constexpr uint32_t kReadWithInvalidate = IBV_WR_DRIVER1;

  struct Traits {
    uint32_t capabilities = PINWATCH_DEVICE_WINDOW_1 | PINWATCH_DEVICE_WINDOW_2;
    uint32_t max_binds = 0;
    bool read_with_invalidate = false;
    bool implicit_odp = false;
    bool reuses_keys = true;
    size_t depth = 128;
  };

  explicit StrictDevice(Traits traits);
  ~StrictDevice() override;

  int open_cache(const pinwatch_cache_options& options, pinwatch_cache** cache) override;
  const pinwatch_window_backend* window_backend() override { return &backend_; }
  bool has_odp() override { return true; }
  ibv_qp* pair() override { return &pair_; }
  int post(ibv_send_wr* first, ibv_send_wr** refused) override;
  bool poll(ibv_wc& completion) override;
  void break_pair() override;
  ibv_wc_status peer_writes(const void* target, uint32_t rkey, std::string_view bytes) override;
  void peer_sends_invalidate(uint32_t rkey) override;
  void peer_offers(std::string_view bytes, ibv_send_wr& read) override;
  void reconnect() override;
  size_t pinned_bytes() override;
  size_t registrations() override { return registered; }

  // Each makes the calls of its kind fail while it is set.
  std::atomic<bool> fails_closes{false}, fails_syncs{false}, fails_deregistrations{false};
  std::function<int()> before_open_window = [] { return 0; };
  std::atomic<size_t> memlock{SIZE_MAX};
  std::atomic<size_t> registered{0}, syncs{0}, prefetched_bytes{0};

 private:
  struct Translation {
    Range bytes;
    uint32_t access = 0;
    uint32_t region = 0;  // its key
    uint32_t pair = 0;    // 0: any
  };
  struct Region {
    ibv_mr handle{};
    Translation own;
    bool on_demand = false;
    bool valid = true;
  };
  struct Window {
    ibv_mw handle{};
    uint32_t key = 0;
    uint32_t binds = 0;
    bool bound = false;
  };
  struct Posted {
    ibv_send_wr request;
    ibv_sge piece;
    uint32_t window_key;  // by which a bind names its window
    uint32_t region_key;
  };

  static StrictDevice& of(void* self) { return *static_cast<StrictDevice*>(self); }

  uint32_t new_key();
  void free_key(uint32_t key);
  int add_region(pinwatch_region& region);
  int remove_region(const pinwatch_region& region);
  int open_window(uint32_t type, ibv_mw** handle);
  int close_window(ibv_mw* handle);
  int bind_type_1(ibv_mw* handle, const ibv_mw_bind& bind);
  int sync();
  void unbind(Window& window);
  ibv_wc_status carry_out(const Posted& posted);
  ibv_wc_status bind(const Posted& posted);
  ibv_wc_status invalidate(uint32_t key);
  ibv_wc_status read(const Posted& posted);

  const Traits traits_;
  pinwatch_window_backend backend_{};
  ibv_qp pair_{};

  std::recursive_mutex mutex_;
  bool dead_ = false;
  uint32_t last_index_ = 0;
  std::set<uint32_t> free_indexes_;
  std::map<uint32_t, Region> regions_;            // by key
  std::map<uint32_t, Window> windows_;            // by index
  std::map<uint32_t, Translation> translations_;  // of bound windows, by key
  std::map<uint32_t, Translation> lingering_;     // until the next sync
  std::deque<Posted> send_queue_;
  std::deque<ibv_wc> received_;
  std::string offered_;
};

}  // namespace pinwatch::test
