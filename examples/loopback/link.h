#pragma once

#include <infiniband/verbs.h>

#include <chrono>
#include <memory>
#include <system_error>

namespace loopback {

template <class T>
using Owned = std::unique_ptr<T, int (*)(T*)>;

inline constexpr uint8_t kFirstPort = 1;
inline constexpr std::chrono::seconds kPatience{30};

inline void check(int error, const char* what) {
  if (error != 0) throw std::system_error(error, std::generic_category(), what);
}

template <class T>
Owned<T> own(T* object, int (*destroy)(T*), const char* what) {
  if (object == nullptr) check(errno, what);
  return {object, destroy};
}

// Brings a reliable queue pair up, towards another on the same port. Soft-RoCE takes 7 retries to
// mean that there is no limit.
void connect(ibv_qp* pair, uint32_t peer, uint8_t retries = 7, uint8_t port = kFirstPort);

// Two reliable queue pairs on one port, connected to each other. An access error breaks both.
class Link {
 public:
  struct End {
    Owned<ibv_cq> completions{nullptr, nullptr};
    Owned<ibv_qp> pair{nullptr, nullptr};
    std::chrono::seconds patience = kPatience;  // a longer wait throws ETIMEDOUT

    [[nodiscard]] ibv_wc next_completion() const;
    // Posts one signalled request, and waits for the next completion.
    ibv_wc_status run(ibv_send_wr request) const;
    ibv_wc_status write(ibv_sge source, const void* target, uint32_t rkey) const;
  };

  // `extended` is a mask of the operations that are to be posted by the ibv_wr_* calls.
  explicit Link(ibv_pd* domain, uint32_t depth = 1, uint64_t extended = 0,
                uint8_t port = kFirstPort);

  End near;
  End far;
};

}  // namespace loopback
