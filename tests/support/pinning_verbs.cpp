#include "tests/support/pinning_verbs.h"

#include <dlfcn.h>

#include <map>
#include <memory>
#include <mutex>
#include <numeric>
#include <set>
#include <vector>

#include "examples/loopback/io_uring.h"
#include "tests/gpu/fake/controls.h"
#include "tests/support/memory.h"
#include "tests/support/strict_windows.h"

namespace pinwatch::test::pinning_verbs {

std::atomic<Paging> paging{Paging::kOnlyClaimed};
std::atomic<bool> reuses_keys{false};

namespace {

fake_cuda::Controls* gpu_driver = nullptr;

// It makes raw system calls, so that the preload sees nothing below the verbs.
class Device {
 public:
  Device() {
    io_uring_rsrc_register table{};
    table.nr = static_cast<uint32_t>(free_slots_.size());
    table.flags = IORING_RSRC_REGISTER_SPARSE;
    must(sys::call(SYS_io_uring_register, ring_.descriptor(), IORING_REGISTER_BUFFERS2, &table,
                   sizeof(table)) == 0,
         "making the buffer table");
    std::iota(free_slots_.begin(), free_slots_.end(), 0);
  }

  // Returns a key, or 0 with errno set. Like Soft-RoCE's, keys are numbered above their low byte.
  uint32_t pin(void* address, size_t length) {
    const std::lock_guard guard(mutex_);
    if (most_keys != 0 && slots_.size() >= static_cast<size_t>(most_keys)) {
      errno = EAGAIN;
      return 0;
    }
    if (const long error = set(free_slots_.back(), {address, length}); error < 0) {
      errno = static_cast<int>(-error);
      return 0;
    }
    if (free_keys_.empty()) free_keys_.push_back(++last_index_ << 8);
    const uint32_t key = free_keys_.back();
    free_keys_.pop_back();
    slots_[key] = free_slots_.back();
    free_slots_.pop_back();
    return key;
  }

  void follow_page_tables(uint32_t key) {
    const std::lock_guard guard(mutex_);
    paged_.insert(key);
  }
  bool is_paged(uint32_t key) {
    const std::lock_guard guard(mutex_);
    return paged_.contains(key);
  }

  uint32_t add_on_gpu(fake_cuda::Pin* pin, uint64_t iova) {
    if (pin == nullptr) return 0;
    const std::lock_guard guard(mutex_);
    on_gpu_[++last_index_ << 8] = {pin, iova};
    return last_index_ << 8;
  }

  void unpin(uint32_t key) {
    const std::lock_guard guard(mutex_);
    if (const auto entry = on_gpu_.extract(key)) return gpu_driver->unpin(entry.mapped().pin);
    set(slots_.at(key), {});
    free_slots_.push_back(slots_.extract(key).mapped());
    paged_.erase(key);
    if (reuses_keys) free_keys_.push_back(key);
  }

  std::string read(const void* address, size_t length, uint32_t key) {
    const std::lock_guard guard(mutex_);
    if (paged_.contains(key)) return {static_cast<const char*>(address), length};
    if (!on_gpu_.contains(key)) return ring_.send(address, length, slots_.at(key));
    const OnGpu& region = on_gpu_.at(key);
    std::string bytes(length, '\0');
    gpu_driver->read(region.pin, address_of(address) - region.iova, bytes.data(), length);
    return bytes;
  }

  void write(void* address, std::string_view bytes, uint32_t key) {
    const std::lock_guard guard(mutex_);
    if (paged_.contains(key)) {
      bytes.copy(static_cast<char*>(address), bytes.size());
    } else {
      ring_.receive(address, bytes, slots_.at(key));
    }
  }

  bool has(uint32_t key) {
    const std::lock_guard guard(mutex_);
    return slots_.contains(key) || on_gpu_.contains(key);
  }

  std::atomic<size_t> registrations{0}, registered_bytes{0}, paged_registrations{0},
      dmabuf_registrations{0};
  std::atomic<int> most_keys{0};
  std::atomic<bool> reregisters{false}, takes_dmabufs{true};

 private:
  struct OnGpu {
    fake_cuda::Pin* pin;
    uint64_t iova;
  };

  long set(uint32_t slot, iovec buffer) const {
    io_uring_rsrc_update2 update{};
    update.offset = slot;
    update.data = address_of(&buffer);
    update.nr = 1;
    return sys::call(SYS_io_uring_register, ring_.descriptor(), IORING_REGISTER_BUFFERS_UPDATE,
                     &update, sizeof(update));
  }

  std::mutex mutex_;
  loopback::IoUring ring_;
  std::vector<uint32_t> free_slots_ = std::vector<uint32_t>(8192);
  std::map<uint32_t, uint32_t> slots_;  // by key
  std::map<uint32_t, OnGpu> on_gpu_;
  std::set<uint32_t> paged_;
  std::vector<uint32_t> free_keys_;
  uint32_t last_index_ = 0;
};

Device& device() {
  static auto* const only = new Device;
  return *only;
}

// A queue takes 64 bytes for each entry, in a mapping of its own.
template <class Queue>
struct PinnedQueue : Queue {
  Range memory;
  uint32_t key = 0;
};

template <class Queue>
Queue* make_queue(size_t entries) {
  const Range memory = Range::clamped(address_of(map(nullptr, 64 * entries)), 64 * entries);
  const uint32_t key = device().pin(memory.pointer(), memory.size());
  return key != 0 ? new PinnedQueue<Queue>{{}, memory, key} : nullptr;
}

template <class Queue>
int destroy_queue(Queue* queue) {
  const std::unique_ptr<PinnedQueue<Queue>> pinned(static_cast<PinnedQueue<Queue>*>(queue));
  device().unpin(pinned->key);
  return munmap(pinned->memory.pointer(), pinned->memory.size());
}

// It pages on demand for RC, but not through a shared receive queue.
int query(ibv_context* /*context*/, const ibv_query_device_ex_input* /*input*/,
          ibv_device_attr_ex* attributes, size_t /*size*/) {
  strict_windows::describe(attributes->orig_attr);
  attributes->orig_attr.max_mr = device().most_keys;
  attributes->odp_caps.general_caps = paging != Paging::kNone ? IBV_ODP_SUPPORT : 0;
  attributes->odp_caps.per_transport_caps.rc_odp_caps = ~uint32_t{IBV_ODP_SUPPORT_SRQ_RECV};
  return 0;
}

}  // namespace

ibv_context* open_device() {
  device();
  return ibv_open_device(nullptr);
}

std::string read(const void* address, size_t length, uint32_t key) {
  return device().read(address, length, key);
}

void write(void* address, std::string_view bytes, uint32_t key) {
  device().write(address, bytes, key);
}

bool is_registered(uint32_t key) { return device().has(key); }

bool faults(void* address, size_t length, uint32_t key) {
  return device().is_paged(key) && !is_mapped(address, length);
}

Counts counts() {
  return {device().registrations, device().registered_bytes, device().paged_registrations,
          device().dmabuf_registrations};
}

std::mutex& mutex_of_deregistration() {
  static std::mutex mutex;
  return mutex;
}

void allow_reregistration(bool allowed) { device().reregisters = allowed; }

void limit_keys(int most) { device().most_keys = most; }

void allow_dmabufs(bool allowed) { device().takes_dmabufs = allowed; }

void use_gpu() { gpu_driver = fake_cuda::controls(); }

ibv_mr* register_extended(ibv_pd* pd, RegionAttributes* attributes) {
  return ibv_reg_mr_iova2(pd, attributes->address, attributes->length, attributes->iova,
                          static_cast<unsigned>(attributes->access));
}

// As in libibverbs, the call goes through the loader, and so through the preload.
ibv_mr* register_buffer(ibv_pd* pd, void* /*buffer*/, void* address, size_t length, int access) {
  RegionAttributes attributes{length, access, 2, 0, address};
  return reinterpret_cast<decltype(&register_extended)>(dlsym(RTLD_DEFAULT, "ibv_reg_mr_ex"))(
      pd, &attributes);
}

// Without a GPU, a page of our own stands for the buffer's.
ibv_mr* register_dmabuf(ibv_pd* pd, uint64_t offset, size_t length, uint64_t iova, int descriptor,
                        int access) {
  if (descriptor < 0) return errno = EBADF, nullptr;
  if (!device().takes_dmabufs) return errno = EOPNOTSUPP, nullptr;
  if (offset % kPage != iova % kPage) return errno = EINVAL, nullptr;
  const uint32_t key =
      gpu_driver != nullptr
          ? device().add_on_gpu(gpu_driver->attach(descriptor, offset, length), iova)
          : device().pin(map(nullptr, kPage), kPage);
  if (key == 0) return nullptr;
  ++device().dmabuf_registrations;
  auto* const region = new ibv_mr{pd->context, pd, pointer_to(iova), length, key, key, key};
  strict_windows::add_region(*region, static_cast<unsigned>(access));
  return region;
}

// The names in brackets are macros too.
#pragma GCC visibility push(default)
extern "C" {

ibv_context* ibv_open_device(ibv_device* /*device*/) {
  auto* table = new verbs_context{};
  table->sz = sizeof(*table);
  table->context.abi_compat = __VERBS_ABI_IS_EXTENDED;
  table->query_device_ex = query;
  table->create_cq_ex = [](ibv_context*, ibv_cq_init_attr_ex* shape) {
    return make_queue<ibv_cq_ex>(shape->cqe);
  };
  table->create_qp_ex = [](ibv_context*, ibv_qp_init_attr_ex* shape) {
    return make_queue<ibv_qp>(shape->cap.max_send_wr);
  };
  strict_windows::equip(table->context);
  return &table->context;
}

int ibv_close_device(ibv_context* /*context*/) { return 0; }

ibv_pd* ibv_alloc_pd(ibv_context* context) { return new ibv_pd{context, 0}; }

ibv_mr* ibv_reg_mr_iova2(ibv_pd* pd, void* addr, size_t length, uint64_t /*iova*/,
                         unsigned access) {
  if (length == 0 ||
      (access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_LOCAL_WRITE)) == IBV_ACCESS_REMOTE_WRITE) {
    errno = EINVAL;
    return nullptr;
  }
  const uint32_t key =
      gpu_driver != nullptr && gpu_driver->has(address_of(addr))
          ? device().add_on_gpu(gpu_driver->pin(address_of(addr), length), address_of(addr))
          : device().pin(addr, length);
  if (key == 0) return nullptr;
  ++device().registrations;
  device().registered_bytes += length;
  device().paged_registrations += (access & IBV_ACCESS_ON_DEMAND) != 0 ? 1 : 0;
  if (paging == Paging::kForAll ||
      (paging == Paging::kForOdp && (access & IBV_ACCESS_ON_DEMAND) != 0)) {
    device().follow_page_tables(key);
  }
  auto* const region = new ibv_mr{pd->context, pd, addr, length, key, key, key};
  strict_windows::add_region(*region, access);
  return region;
}

ibv_mr*(ibv_reg_mr)(ibv_pd* pd, void* addr, size_t length, int access) {
  return ibv_reg_mr_iova2(pd, addr, length, address_of(addr), static_cast<unsigned>(access));
}

int ibv_rereg_mr(ibv_mr* mr, int flags, ibv_pd* /*pd*/, void* addr, size_t length, int /*access*/) {
  if ((flags & ~IBV_REREG_MR_FLAGS_SUPPORTED) != 0) return errno = EINVAL, IBV_REREG_MR_ERR_INPUT;
  if (!device().reregisters) return errno = EOPNOTSUPP, IBV_REREG_MR_ERR_CMD;
  if ((flags & IBV_REREG_MR_CHANGE_TRANSLATION) == 0) return 0;
  const uint32_t key = device().pin(addr, length);
  if (key == 0) return IBV_REREG_MR_ERR_CMD;
  device().unpin(mr->lkey);
  *mr = {mr->context, mr->pd, addr, length, key, key, key};
  return 0;
}

int ibv_dereg_mr(ibv_mr* mr) {
  mutex_of_deregistration().lock();
  mutex_of_deregistration().unlock();
  if (strict_windows::refuses()) return EIO;
  if (!strict_windows::remove_region(*mr)) return EBUSY;
  device().unpin(mr->lkey);
  delete mr;
  return 0;
}

ibv_cq* ibv_create_cq(ibv_context* context, int cqe, void* /*cq_context*/,
                      ibv_comp_channel* /*channel*/, int /*comp_vector*/) {
  auto* queue = make_queue<ibv_cq>(static_cast<size_t>(cqe));
  if (queue != nullptr) queue->context = context;
  return queue;
}

int ibv_resize_cq(ibv_cq* /*cq*/, int cqe) {
  return make_queue<ibv_cq>(static_cast<size_t>(cqe)) != nullptr ? 0 : errno;
}

ibv_srq* ibv_create_srq(ibv_pd* /*pd*/, ibv_srq_init_attr* srq_init_attr) {
  return make_queue<ibv_srq>(srq_init_attr->attr.max_wr);
}

ibv_qp* ibv_create_qp(ibv_pd* pd, ibv_qp_init_attr* qp_init_attr) {
  auto* pair = make_queue<ibv_qp>(qp_init_attr->cap.max_send_wr);
  if (pair == nullptr) return nullptr;
  pair->context = pd->context;
  pair->send_cq = qp_init_attr->send_cq;
  pair->recv_cq = qp_init_attr->recv_cq;
  pair->qp_type = qp_init_attr->qp_type;
  pair->qp_context = qp_init_attr->qp_context;
  pair->pd = pd;
  if (strict_windows::add_pair(*pair)) return pair;
  destroy_queue(pair);
  return errno = EAGAIN, nullptr;  // as a container's limit gives
}

int ibv_destroy_qp(ibv_qp* qp) {
  strict_windows::remove_pair(*qp);
  return destroy_queue(qp);
}

int ibv_destroy_cq(ibv_cq* cq) { return destroy_queue(cq); }

UserMemory* mlx5dv_devx_umem_reg(ibv_context* /*context*/, void* address, size_t length,
                                 uint32_t /*access*/) {
  const uint32_t key = device().pin(address, length);
  return key != 0 ? new UserMemory{key} : nullptr;
}

UserMemory* mlx5dv_devx_umem_reg_ex(ibv_context* context, UserMemoryRequest* request) {
  return mlx5dv_devx_umem_reg(context, request->address, request->length, request->access);
}

int mlx5dv_devx_umem_dereg(UserMemory* memory) {
  device().unpin(memory->id);
  delete memory;
  return 0;
}

int mlx5dv_init_obj(DirectQueues* /*queues*/, uint64_t /*has*/) { return 0; }

int ibv_dealloc_pd(ibv_pd* pd) {
  if (strict_windows::uses(pd)) return EBUSY;
  delete pd;
  return 0;
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace pinwatch::test::pinning_verbs
