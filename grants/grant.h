// A grant, and the records that grants share. All are under the pool's lock, unless they say not.
#pragma once

#include "base/containers/handoff_stack.h"
#include "grants/owners.h"
#include "grants/windows.h"
#include "notifier/watch.h"

namespace pinwatch::grants {

struct ById;
struct ByKey;
struct Chain;
struct Queue;

inline bool is_window(pinwatch_method method) {
  return method == PINWATCH_METHOD_WINDOW_1 || method == PINWATCH_METHOD_WINDOW_2;
}

// The grants that hold one region.
struct Pin : IntervalNode<Pin> {
  size_t bytes = 0;
  size_t active = 0;
  size_t revoked = 0;

  [[nodiscard]] size_t unused_bytes() const { return active == 0 && revoked != 0 ? bytes : 0; }
};

struct GrantFields {
  // How far the device is with taking the key away.
  enum class Key : uint8_t {
    kLive,
    kInvalidating,  // the request is posted, and any later completion confirms it
    kInvalid,
    kUnknown,  // a request has failed, so only closing the window is sure
  };

  Range bytes;
  uint32_t access = 0;
  uint32_t rkey = 0;
  pinwatch_method method = PINWATCH_METHOD_BEST;
  bool is_sink = false;
  notifier::Sharing memory{};  // set before the watch is published
  bool spent = false;
  bool urgent = false;  // it is fenced as soon as can be
  Key key_state = Key::kLive;
  uint32_t end = 0;  // enum pinwatch_end, and 0 while it is active
  sys::Nanos revoked_at = 0;

  pinwatch_lease lease{};
  Window* window = nullptr;
  Pin* pin = nullptr;
  Queue* queue = nullptr;
  Owner* holder = nullptr;
  // While it is set, a request may refer to the window, which must therefore stay open.
  Chain* chain = nullptr;
  ibv_send_wr request{};
  bool is_waiting = false;  // in its queue

  [[nodiscard]] bool revoked() const { return end != 0; }
};

class Grant final : public notifier::Watch,
                    public GrantFields,
                    public Notice,
                    public IntervalNode<ById>,
                    public IntervalNode<ByKey> {
 public:
  using Stack = HandoffStack<Grant>;

  // The grant pushes itself there, once, when its memory goes. Returns 0, -EAGAIN or -ENOMEM.
  int watch(Stack& unmapped);

  std::atomic<bool> in_stack{false};  // changed() pairs with destroy_grant()
  Grant* next_in_stack = nullptr;

  ListLink<Grant> revoked_link;  // among the revoked
  ListLink<Grant> queue_link;    // in a chain, waiting in its queue, or in a batch

 private:
  [[nodiscard]] bool waits_for_unmap() const override { return true; }
  bool changed(const notifier::Change& change, bool first) override;
  [[nodiscard]] trace::Registration describe() const override;

  bool lost_ = false;  // under the registry's lock
};

using GrantList = List<Grant, &Grant::queue_link>;

// A queue pair of the caller's, or none. It is kept while it has grants, or has failed.
struct Queue : IntervalNode<Queue> {
  ibv_qp* pair = nullptr;
  uint32_t number = 0;
  bool failed = false;
  size_t grants = 0;
  GrantList waiting;  // revoked, and in no chain
};

// Requests that are with the caller or the device: invalidations, and then at most one bind.
struct Chain : IntervalNode<Chain> {
  Queue* queue = nullptr;
  GrantList grants;
};

}  // namespace pinwatch::grants
