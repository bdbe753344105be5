// Grants by each method that the device has.
#include <pinwatch/grants.h>

#include "tools/selftest/cannot_run.h"
#include "tools/selftest/memory.h"
#include "tools/selftest/rdma/rdma.h"

namespace pinwatch::selftest::rdma {
namespace {

constexpr uint32_t kLongestChain = 4;

int checked(int result, const char* what) {
  loopback::check(std::max(-result, 0), what);
  return result;
}

// One grant of a page, whose key has been seen to work. A type 2 window works through one queue
// pair only, so the peer keeps to one.
class Granted {
 public:
  Granted(const loopback::Verbs& device, pinwatch_method method)
      : source_(device.register_buffer(pages_.at(1), kPage, 0)),
        link_(device.new_link(2 * kLongestChain)),
        cache_(device.domain()) {
    pinwatch_pool_options options{};
    options.size = sizeof(options);
    options.max_requests = kLongestChain;
    options.method = method;
    pinwatch_pool* pool = nullptr;
    const int error = pinwatch_pool_open(cache_.get(), &options, &pool);
    if (error == -EOPNOTSUPP) throw CannotRun("the device has no window of this type");
    checked(error, "pinwatch_pool_open");
    pool_ = {pool, [this](pinwatch_pool* opened) {
               pinwatch_forget_qp(opened, pair());
               pinwatch_pool_close(opened);
             }};
    const pinwatch_grant_request request{
        sizeof(request), pages_.at(), kPage, PINWATCH_REMOTE_WRITE, 0, pair(), 0, 0};
    checked(pinwatch_grant(pool, &request, &grant_), "pinwatch_grant");
    complete(grant_.chain);
    peer().must_arrive(pages_.at(), grant_.rkey);
  }

  void revoke_and_fence() {
    checked(pinwatch_revoke(pool_.get(), grant_.id), "pinwatch_revoke");
    checked(pinwatch_fence_grant(pool_.get(), grant_.id), "pinwatch_fence_grant");
  }

  void revoke_and_fence_by_completion() {
    checked(pinwatch_revoke(pool_.get(), grant_.id), "pinwatch_revoke");
    pinwatch_chain chain{};
    checked(pinwatch_begin_fence(pool_.get(), pair(), grant_.id, &chain), "pinwatch_begin_fence");
    complete(chain);
    require(pinwatch_grant_state(pool_.get(), grant_.id) == PINWATCH_FENCED,
            "the completion did not fence the grant");
  }

  void unmap_and_fence() {
    if ((pinwatch_features() & (PINWATCH_HAS_HOOKS | PINWATCH_HAS_KERNEL)) == 0) {
      throw CannotRun("this process has no event source");
    }
    munmap(pages_.at(), kPage);
    checked(pinwatch_fence_grant(pool_.get(), PINWATCH_ALL_GRANTS), "pinwatch_fence_grant");
  }

  void must_be_refused() { peer().must_be_refused(pages_.at(), grant_.rkey); }

 private:
  [[nodiscard]] ibv_qp* pair() const { return link_.near.pair.get(); }

  Peer peer() {
    return {PINWATCH_REMOTE_WRITE, &pinwatch_region::rkey,
            [this](char* target, uint32_t rkey, std::string_view bytes) {
              bytes.copy(pages_.at(1), kPage);
              return is_accepted(link_.far.write(
                  {address_of(pages_.at(1)), static_cast<uint32_t>(bytes.size()), source_->lkey},
                  target, rkey));
            }};
  }

  void complete(const pinwatch_chain& chain) {
    ibv_send_wr* refused = nullptr;
    if (const int error =
            chain.first != nullptr ? ibv_post_send(pair(), chain.first, &refused) : 0) {
      pinwatch_refused(pool_.get(), refused);
      loopback::check(error, "posting the pool's requests");
    }
    if (chain.count == 0) return;
    const ibv_wc completion = link_.near.next_completion();
    require(
        pinwatch_completed(pool_.get(), &completion) == 1,
        std::string("a request of the pool ended with: ") + ibv_wc_status_str(completion.status));
  }

  Pages pages_{2};  // the granted one, and the peer's
  loopback::Owned<ibv_mr> source_;
  loopback::Link link_;
  Cache cache_;
  std::shared_ptr<pinwatch_pool> pool_;
  pinwatch_granted grant_{};
};

}  // namespace

Result check_grants(loopback::Verbs& device) {
  using Method = std::pair<std::string, pinwatch_method>;
  using End = std::pair<std::string, void (Granted::*)()>;
  std::vector<Result> cases;
  for (const Method& method :
       {Method("window_2", PINWATCH_METHOD_WINDOW_2), Method("window_1", PINWATCH_METHOD_WINDOW_1),
        Method("registration", PINWATCH_METHOD_REGISTRATION)}) {
    for (const End& end : {End("fence", &Granted::revoke_and_fence),
                           End("fence_by_completion", &Granted::revoke_and_fence_by_completion),
                           End("munmap", &Granted::unmap_and_fence)}) {
      const bool has_a_chain = method.second != PINWATCH_METHOD_REGISTRATION;
      if (end.second == &Granted::revoke_and_fence_by_completion && !has_a_chain) continue;
      cases.push_back(attempt(method.first + '/' + end.first, [&] {
        Granted granted(device, method.second);
        (granted.*end.second)();
        granted.must_be_refused();
        return Result();
      }));
    }
  }
  return sum_up(cases, "a grant's key worked, and was refused after its fence, in " +
                           std::to_string(count(cases, Verdict::kPassed)) + " cases");
}

}  // namespace pinwatch::selftest::rdma
