// A reliable queue pair of our own that is connected to itself. It carries one request at a time.
#pragma once

#include <infiniband/verbs.h>

#include <memory>

#include "base/range.h"

namespace pinwatch::libibverbs {

template <class T>
using Owned = std::unique_ptr<T, int (*)(T*)>;

class LoopbackPair {
 public:
  // `remote_rights` are the operations that it accepts as their target.
  LoopbackPair(ibv_pd* domain, unsigned remote_rights);

  // False if the device has no room for it, or no active port.
  explicit operator bool() const { return pair_ != nullptr; }

  bool post(ibv_send_wr request);
  // Waits for the posted request. After a failure the pair is of no more use.
  bool succeeds();
  // Whether an error has ended the connection. It takes no completion, because mlx5's provider may
  // print each one that has failed.
  bool has_failed();

  // Binds a type 1 window under its next key, and waits for that. No bytes take it back.
  bool bind(ibv_mw& window, ibv_mr& region, Range bytes, unsigned rights);

  static bool is_one(const ibv_qp& pair) { return address_of(pair.qp_context) == kMark; }

 private:
  static constexpr uintptr_t kMark = 0x70696e7761746368;  // no address

  Owned<ibv_cq> completions_{nullptr, nullptr};
  Owned<ibv_qp> pair_{nullptr, nullptr};
};

}  // namespace pinwatch::libibverbs
