// Releases buffers under work requests and remote keys in each way that the sanitizer knows, and
// rightly in ways that look alike. It needs a device. With an argument, it registers by
// ibv_reg_mr_ex.
#include <dlfcn.h>

#include <array>
#include <cstring>
#include <thread>

#include "examples/loopback/verbs.h"
#include "tests/sanitizer/common.h"
#include "tests/support/pinning_verbs.h"

namespace pinning_verbs = pinwatch::test::pinning_verbs;

namespace {

constexpr unsigned kRemote = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;

ibv_pd* domain = nullptr;

decltype(&pinning_verbs::register_extended) register_extended = nullptr;

ibv_mr* register_memory(char* memory, size_t bytes, unsigned access) {
  pinning_verbs::RegionAttributes attributes{bytes, static_cast<int>(access), 2, 0, memory};
  return register_extended != nullptr ? register_extended(domain, &attributes)
                                      : ibv_reg_mr(domain, memory, bytes, access);
}

struct Buffer {
  explicit Buffer(size_t bytes = kSmall, unsigned access = IBV_ACCESS_LOCAL_WRITE)
      : Buffer(allocate(bytes), bytes, access) {}
  Buffer(char* memory, size_t bytes, unsigned access)
      : data(memory),
        region(register_memory(memory, bytes, access)),
        piece{reinterpret_cast<uintptr_t>(memory), 8, region->lkey} {}

  // Rightly.
  void release() const {
    need(ibv_dereg_mr(region) == 0);
    free(data);
  }

  char* data;
  ibv_mr* region;
  ibv_sge piece;
};

enum Features : unsigned { kPlain = 0, kExtended = 1, kShared = 2, kSignalsAll = 4 };

// A queue pair that sends and one that receives, with one completion queue.
class Loop {
 public:
  explicit Loop(unsigned features = kPlain) {
    ibv_cq_init_attr_ex wanted{};
    wanted.cqe = 64;
    if ((features & kExtended) != 0) extended_ = ibv_create_cq_ex(domain->context, &wanted);
    queue_ = extended_ != nullptr ? ibv_cq_ex_to_cq(extended_)
                                  : ibv_create_cq(domain->context, 64, nullptr, nullptr, 0);
    ibv_srq_init_attr size{nullptr, {8, 1, 0}};
    if ((features & kShared) != 0) shared_ = ibv_create_srq(domain, &size);
    ibv_qp_init_attr_ex shape{};
    shape.send_cq = shape.recv_cq = queue_;
    shape.srq = shared_;
    shape.cap = {8, 8, 2, 2, 16};
    shape.qp_type = IBV_QPT_RC;
    shape.sq_sig_all = (features & kSignalsAll) != 0 ? 1 : 0;
    shape.comp_mask =
        IBV_QP_INIT_ATTR_PD | (extended_ != nullptr ? IBV_QP_INIT_ATTR_SEND_OPS_FLAGS : 0);
    shape.pd = domain;
    shape.send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_RDMA_WRITE;
    pair = ibv_create_qp_ex(domain->context, &shape);
    receiver_ = ibv_create_qp_ex(domain->context, &shape);
    need(pair != nullptr && receiver_ != nullptr &&
         (extended_ != nullptr) == ((features & kExtended) != 0));
    loopback::connect(pair, receiver_->qp_num);
    loopback::connect(receiver_, pair->qp_num);
  }
  Loop(const Loop&) = delete;
  Loop& operator=(const Loop&) = delete;
  ~Loop() {
    ibv_destroy_qp(pair);
    ibv_destroy_qp(receiver_);
    if (shared_ != nullptr) ibv_destroy_srq(shared_);
    ibv_destroy_cq(queue_);
  }

  void receive(ibv_sge piece, uint64_t id = 0) const {
    ibv_recv_wr request{id, nullptr, &piece, 1};
    ibv_recv_wr* refused = nullptr;
    need((shared_ != nullptr ? ibv_post_srq_recv(shared_, &request, &refused)
                             : ibv_post_recv(receiver_, &request, &refused)) == 0);
  }

  // A send, or a write if there is a target.
  void post(ibv_sge piece, unsigned flags, const Buffer* target = nullptr,
            uint64_t offset = 0) const {
    const uint64_t address = target != nullptr ? target->piece.addr + offset : 0;
    if (extended_ != nullptr) {
      ibv_qp_ex* own = ibv_qp_to_qp_ex(pair);
      ibv_wr_start(own);
      own->wr_id = 0;
      own->wr_flags = flags;
      target != nullptr ? ibv_wr_rdma_write(own, target->region->rkey, address) : ibv_wr_send(own);
      ibv_wr_set_sge_list(own, 1, &piece);
      return need(ibv_wr_complete(own) == 0);
    }
    ibv_send_wr request{};
    request.sg_list = &piece;
    request.num_sge = 1;
    request.opcode = target != nullptr ? IBV_WR_RDMA_WRITE : IBV_WR_SEND;
    request.send_flags = flags;
    request.wr.rdma = {address, target != nullptr ? target->region->rkey : 0};
    ibv_send_wr* refused = nullptr;
    need(ibv_post_send(pair, &request, &refused) == 0);
  }

  void wait(ibv_wc_status expected = IBV_WC_SUCCESS) const {
    ibv_wc completion{};
    ibv_poll_cq_attr nothing{};
    while (extended_ != nullptr ? ibv_start_poll(extended_, &nothing) != 0
                                : ibv_poll_cq(queue_, 1, &completion) != 1) {
      std::this_thread::yield();
    }
    need((extended_ != nullptr ? extended_->status : completion.status) == expected);
    if (extended_ != nullptr) ibv_end_poll(extended_);
  }

  void move_to(ibv_qp_state state) const {
    ibv_qp_attr attributes{};
    attributes.qp_state = state;
    need(ibv_modify_qp(receiver_, &attributes, IBV_QP_STATE) == 0);
  }

  ibv_qp* pair = nullptr;

 private:
  ibv_qp* receiver_ = nullptr;
  ibv_cq_ex* extended_ = nullptr;
  ibv_cq* queue_ = nullptr;
  ibv_srq* shared_ = nullptr;
};

// A line that says "3 errors" must be found with each kind of queue.
void released_in_flight(unsigned features, const Buffer& target) {
  const Loop loop(features);
  const Buffer received;
  const Buffer waiting(kLarge);
  loop.receive(received.piece, 1);
  loop.receive(waiting.piece, 2);
  loop.post(target.piece, IBV_SEND_SIGNALED);
  loop.wait(), loop.wait();
  received.release();
  free(waiting.data);  // 3 errors: freed while a receive of 8 B
  ibv_dereg_mr(waiting.region);

  const Buffer unpolled;
  loop.post(unpolled.piece, IBV_SEND_SIGNALED, &target);
  ibv_dereg_mr(unpolled.region);  // 3 errors: deregistered while an RDMA write
  free(unpolled.data);
}

// All have the same wr_id.
void unsignalled(unsigned features, const Buffer& target) {
  const Loop loop(features);
  const std::array<Buffer, 3> sources{Buffer(), Buffer(), Buffer()};
  loop.post(sources[0].piece, 0, &target);
  loop.post(sources[1].piece, IBV_SEND_SIGNALED, &target);
  loop.post(sources[2].piece, 0, &target);
  loop.wait();
  sources[0].release(), sources[1].release();
  free(sources[2].data);  // 3 errors: freed while an RDMA write
  ibv_dereg_mr(sources[2].region);
}

void with_another_iova() {
  char* pages = map_pages(kLarge);
  ibv_mr* region =
      ibv_reg_mr_iova(domain, pages, kLarge, 1 << 20, unsigned{IBV_ACCESS_LOCAL_WRITE});
  const Loop loop;
  loop.receive({(1 << 20) + kLarge / 2, 8, region->lkey});
  munmap(pages, kLarge / 2);
  munmap(pages + kLarge / 2, kLarge / 2);  // error: unmapped while a receive
  ibv_dereg_mr(region);
}

void written_after_free(const Buffer& source) {
  const Loop loop;
  const Buffer small(kSmall, kRemote);
  const Buffer large(kLarge, kRemote);
  const Buffer mapped(map_pages(kLarge), kLarge, kRemote);
  free(small.data);             // error: freed: 8 bytes changed from offset 40 of
  free(large.data);             // error: freed: 8 bytes changed from offset 40 of
  munmap(mapped.data, kLarge);  // error: unmapped: 8 bytes changed from offset 40 of
  for (const Buffer* freed : {&small, &large, &mapped}) {
    loop.post(source.piece, IBV_SEND_SIGNALED, freed, 40);
    loop.wait();
    ibv_dereg_mr(freed->region);
  }
}

void revoked(unsigned features, const Buffer& source) {
  const Loop loop(features);
  const Buffer discarded(map_pages(kLarge), kLarge, kRemote);
  madvise(discarded.data, kLarge, MADV_DONTNEED);  // 3 errors: remote access.* revoked
  loop.post(source.piece, IBV_SEND_SIGNALED, &discarded);
  loop.wait(IBV_WC_REM_ACCESS_ERR);
  ibv_dereg_mr(discarded.region);
}

// The quarantine must not keep the address from coming back.
void stale_key_with_remote_rights(const Buffer& target) {
  const Loop loop;
  const Buffer cached(kLarge, kRemote);
  free(cached.data);  // error: used lkey
  need(reinterpret_cast<uintptr_t>(allocate(kLarge)) == cached.piece.addr);
  loop.post(cached.piece, IBV_SEND_SIGNALED, &target);
  loop.wait();
  ibv_dereg_mr(cached.region);
}

void correct_endings(unsigned features, const Buffer& target) {
  for (const ibv_qp_state state : {IBV_QPS_ERR, IBV_QPS_RESET}) {
    const Buffer flushed;
    const Loop loop(features & ~kShared);
    loop.receive(flushed.piece);
    loop.move_to(state);
    if (state == IBV_QPS_ERR) loop.wait(IBV_WC_WR_FLUSH_ERR);
    flushed.release();
  }
  const Buffer abandoned;
  Loop(features).receive(abandoned.piece);
  Loop(features).post(abandoned.piece, 0, &target);
  abandoned.release();

  const Loop loop(features | kSignalsAll);
  const Buffer sent;
  for (int round = 0; round < 100; ++round) loop.post(sent.piece, 0, &target), loop.wait();
  sent.release();
}

void correct_without_a_transfer(const Buffer& target) {
  const Buffer buffer;
  const Loop plain;
  plain.post(buffer.piece, IBV_SEND_INLINE, &target);
  std::array<ibv_sge, 9> too_many{};
  too_many.fill(buffer.piece);
  ibv_sge accepted = target.piece;
  ibv_recv_wr second{0, nullptr, too_many.data(), too_many.size()};
  ibv_recv_wr first{0, &second, &accepted, 1};
  ibv_recv_wr* refused = nullptr;
  need(ibv_post_recv(plain.pair, &first, &refused) != 0 && refused == &second);

  const Loop extended(kExtended);
  ibv_qp_ex* own = ibv_qp_to_qp_ex(extended.pair);
  ibv_wr_start(own);
  ibv_wr_send(own);
  ibv_wr_set_sge(own, buffer.piece.lkey, buffer.piece.addr, 8);
  ibv_wr_abort(own);
  buffer.release();

  const Buffer lazy(kLarge, kRemote);
  free(lazy.data);
  ibv_dereg_mr(lazy.region);
}

}  // namespace

int main(int argc, char** /*argv*/) {
  if (argc > 1) {
    register_extended =
        reinterpret_cast<decltype(register_extended)>(dlsym(RTLD_DEFAULT, "ibv_reg_mr_ex"));
    need(register_extended != nullptr);
  }
  fix_the_threshold();
  const auto device = loopback::Verbs::open();
  domain = device->domain();
  const Buffer other(kSmall, kRemote);
  for (const unsigned features : {kPlain, kExtended, kShared}) {
    released_in_flight(features, other);
    unsignalled(features, other);
    revoked(features, other);
    correct_endings(features, other);
  }
  with_another_iova();
  written_after_free(other);
  stale_key_with_remote_rights(other);
  correct_without_a_transfer(other);
  other.release();
  std::puts("finished");
}
