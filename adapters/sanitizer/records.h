// What the sanitizer knows of the program's registrations, and of the transfers that use them.
#pragma once

#include "adapters/guard.h"
#include "base/containers/interval_tree.h"
#include "base/containers/list.h"
#include "trace/format.h"

namespace pinwatch::sanitizer {

struct ByNumber;
struct Key;
class Queue;
struct Transfer;

// A work request, or a middleware's like of one.
struct Request {
  uint64_t id = 0;  // by which its completion names it
  trace::Kind holder = trace::Kind::kVerbs;
  trace::Operation operation{};
  bool is_signalled = true;
  uint32_t rkey = 0;
  uint64_t remote_address = 0;
  uint64_t serial = 0;
  // Null, or asked under the lock before an error is reported. It may end transfers.
  bool (*is_still_held)(Transfer& transfer) = nullptr;
  void* context = nullptr;  // the adapter's own
};

// One piece of local memory that a request uses.
struct Transfer : IntervalNode<Transfer>, IntervalNode<ByNumber> {
  Request request;
  Range bytes;
  trace::Stack posted_at{};
  bool is_watched = false;  // a release of its bytes is an error
  Queue* queue = nullptr;   // null once it has ended
  Key* local_key = nullptr;
  ListLink<Transfer> in_queue;
  ListLink<Transfer> of_key;
};

struct KeyFacts {
  uintptr_t owner = 0;  // a device's context, or a ring's descriptor
  trace::Registration shown;
  uint64_t iova = 0;
  bool peers_can_write = false;
  trace::Stack registered_at{};
  preload::Guard* guard = nullptr;
};

struct Key : KeyFacts, IntervalNode<Key>, IntervalNode<ByNumber> {
  uint64_t serial = 0;  // 0 while it is not known to the sanitizer
  List<Transfer, &Transfer::of_key> transfers;

  // A dma-buf's addresses mean nothing to this process's page tables.
  [[nodiscard]] Range host_bytes() const {
    return shown.kind == trace::Kind::kDmaBuf ? Range{} : shown.range;
  }
};

}  // namespace pinwatch::sanitizer
