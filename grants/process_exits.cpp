#include "grants/owners.h"

#include <poll.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <cerrno>
#include <mutex>

#include "base/containers/arena.h"
#include "base/lock.h"
#include "base/threads.h"
#include "runtime/worker.h"

namespace pinwatch::grants::process_exits {
namespace {

struct State {
  Lock<LockRank::kStartUp> starting;
  int poller = 0;
  int interrupter = 0;             // an eventfd, made when it is first needed
  std::atomic<uint64_t> count{0};  // wait_for_exits() pairs with count()
};
PINWATCH_FORK_WIPED(State, state);

void wait_for_exits() {
  while (!thread_must_end(Role::kOwners)) {
    epoll_event event{};
    // If the program has closed the descriptor, the pools look for themselves now and then.
    if (sys::call(SYS_epoll_pwait, state.poller, &event, 1, -1, nullptr, 0) < 0) {
      sys::sleep_for(100 * sys::kMillisecond);
    }
    state.count.fetch_add(1);
    worker::wake();
  }
}

void interrupt_the_wait() {
  epoll_event once{};
  once.events = EPOLLIN | EPOLLONESHOT;
  const bool is_new = state.interrupter <= 0;
  if (is_new) state.interrupter = sys::status(SYS_eventfd2, 1, EFD_CLOEXEC);
  sys::call(SYS_epoll_ctl, state.poller, is_new ? EPOLL_CTL_ADD : EPOLL_CTL_MOD, state.interrupter,
            &once);
}

int start() {
  const std::lock_guard guard(state.starting);
  if (state.poller <= 0) state.poller = sys::status(SYS_epoll_create1, EPOLL_CLOEXEC);
  if (state.poller < 0) return state.poller;
  return start_thread(Role::kOwners, wait_for_exits, interrupt_the_wait) ? 0 : -EAGAIN;
}

}  // namespace

Descriptor watch(int pid) {
  if (const int error = start()) return Descriptor(error);
  Descriptor process(sys::status(SYS_pidfd_open, pid, 0));
  if (!process.valid()) return process;
  epoll_event once{};
  once.events = EPOLLIN | EPOLLONESHOT;
  const int error = sys::status(SYS_epoll_ctl, state.poller, EPOLL_CTL_ADD, process.get(), &once);
  return error == 0 ? std::move(process) : Descriptor(error);
}

bool has_ended(const Descriptor& process) {
  pollfd asked{.fd = process.get(), .events = POLLIN, .revents = 0};
  timespec at_once{};
  return process.valid() && sys::call(SYS_ppoll, &asked, 1, &at_once, nullptr, 0) == 1 &&
         (asked.revents & POLLIN) != 0;
}

uint64_t count() { return state.count.load(); }

}  // namespace pinwatch::grants::process_exits
