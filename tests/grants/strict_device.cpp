#include "tests/grants/strict_device.h"

#include <gtest/gtest.h>

#include "tests/support/memory.h"

namespace pinwatch::test {

StrictDevice::StrictDevice(Traits traits) : traits_(traits) {
  backend_ = {
      sizeof(backend_),
      this,
      traits.capabilities,
      traits.max_binds,
      traits.read_with_invalidate ? kReadWithInvalidate : 0,
      [](void* self, uint32_t type, ibv_mw** window) { return of(self).open_window(type, window); },
      [](void* self, ibv_mw* window) { return of(self).close_window(window); },
      [](void* self, ibv_qp*, ibv_mw* window, ibv_mw_bind* bind) {
        return of(self).bind_type_1(window, *bind);
      },
      [](void* self) { return of(self).sync(); }};
  pair_.qp_num = 1;
  pair_.state = IBV_QPS_RTS;
}

StrictDevice::~StrictDevice() {
  EXPECT_EQ(regions_.size(), 0U) << "registrations leaked";
  EXPECT_EQ(windows_.size(), 0U) << "windows leaked";
}

int StrictDevice::open_cache(const pinwatch_cache_options& options, pinwatch_cache** cache) {
  const pinwatch_backend backend{
      sizeof(backend),
      this,
      [](void* self, pinwatch_region* region) { return of(self).add_region(*region); },
      [](void* self, const pinwatch_region* region) { return of(self).remove_region(*region); },
      [](void*, uint32_t) { return 1; },
      [](void* self, const pinwatch_region*, const void*, size_t length) {
        of(self).prefetched_bytes += length;
        return 0;
      },
      traits_.implicit_odp ? 1U : 0U};
  return pinwatch_cache_open(&backend, &options, cache);
}

uint32_t StrictDevice::new_key() {
  const uint32_t index =
      free_indexes_.empty() ? ++last_index_ : free_indexes_.extract(free_indexes_.begin()).value();
  return index << 8 | 0x42;
}

void StrictDevice::free_key(uint32_t key) {
  if (traits_.reuses_keys) free_indexes_.insert(key >> 8);
}

int StrictDevice::add_region(pinwatch_region& region) {
  const std::lock_guard guard(mutex_);
  const Range bytes = Range::clamped(address_of(region.address), region.length);
  const bool on_demand = region.kind == PINWATCH_KIND_ODP;
  if (bytes == Range::everything() && !traits_.implicit_odp) return -EOPNOTSUPP;
  if (!on_demand && !is_mapped(region.address, region.length)) return -EFAULT;
  if (!on_demand && memlock != SIZE_MAX && pinned_bytes() + bytes.pages().size() > memlock) {
    return -ENOMEM;
  }
  const uint32_t key = new_key();
  Region& added = regions_[key] = {.own = {bytes, region.access, key}, .on_demand = on_demand};
  region.lkey = region.rkey = added.handle.lkey = key;
  region.handle = &added.handle;
  ++registered;
  return 0;
}

int StrictDevice::remove_region(const pinwatch_region& region) {
  const std::lock_guard guard(mutex_);
  if (fails_deregistrations) return -EIO;
  for (const auto* table : {&translations_, &lingering_}) {
    for (const auto& [key, translation] : *table) {
      EXPECT_NE(translation.region, region.lkey) << "unpinned while key " << key << " reaches it";
    }
  }
  EXPECT_EQ(regions_.erase(region.lkey), 1U) << "deregistered twice";
  free_key(region.lkey);
  return 0;
}

size_t StrictDevice::pinned_bytes() {
  const std::lock_guard guard(mutex_);
  size_t bytes = 0;
  for (const auto& [key, region] : regions_) {
    bytes += region.on_demand ? 0 : region.own.bytes.pages().size();
  }
  return bytes;
}

int StrictDevice::open_window(uint32_t type, ibv_mw** handle) {
  if (const int error = before_open_window()) return error;
  const std::lock_guard guard(mutex_);
  const uint32_t key = new_key();
  Window& window = windows_[key >> 8];
  window.key = window.handle.rkey = key;
  window.handle.type = static_cast<ibv_mw_type>(type);
  *handle = &window.handle;
  return 0;
}

int StrictDevice::close_window(ibv_mw* handle) {
  const std::lock_guard guard(mutex_);
  if (fails_closes) return -EIO;
  const uint32_t index = handle->rkey >> 8;
  for (const Posted& posted : send_queue_) {
    EXPECT_FALSE(!dead_ && posted.window_key >> 8 == index) << "closed with its bind still queued";
  }
  unbind(windows_.at(index));
  free_key(handle->rkey);
  windows_.erase(index);
  return 0;
}

void StrictDevice::unbind(Window& window) {
  if (std::exchange(window.bound, false)) lingering_.insert(translations_.extract(window.key));
}

int StrictDevice::sync() {
  const std::lock_guard guard(mutex_);
  if (fails_syncs) return -EIO;
  lingering_.clear();
  ++syncs;
  return 0;
}

int StrictDevice::bind_type_1(ibv_mw* handle, const ibv_mw_bind& bind) {
  ibv_send_wr request{};
  request.wr_id = bind.wr_id;
  request.send_flags = bind.send_flags;
  request.opcode = IBV_WR_BIND_MW;
  request.bind_mw = {handle, ibv_inc_rkey(handle->rkey), bind.bind_info};
  ibv_send_wr* refused = nullptr;
  const int error = post(&request, &refused);
  if (error == 0) handle->rkey = request.bind_mw.rkey;
  return error;
}

int StrictDevice::post(ibv_send_wr* first, ibv_send_wr** refused) {
  const std::lock_guard guard(mutex_);
  for (ibv_send_wr* request = first; request != nullptr; request = request->next) {
    EXPECT_EQ(request->send_flags & IBV_SEND_FENCE, 0U) << "it stalls the send queue";
    if (send_queue_.size() >= traits_.depth) {
      *refused = request;
      return ENOMEM;
    }
    const bool binds = request->opcode == IBV_WR_BIND_MW;
    send_queue_.push_back({*request, request->num_sge != 0 ? *request->sg_list : ibv_sge{},
                           binds ? request->bind_mw.mw->rkey : 0,
                           binds ? request->bind_mw.bind_info.mr->lkey : 0});
  }
  return 0;
}

bool StrictDevice::poll(ibv_wc& completion) {
  const std::lock_guard guard(mutex_);
  while (!send_queue_.empty()) {
    const Posted posted = send_queue_.front();
    send_queue_.pop_front();
    completion = {};
    completion.wr_id = posted.request.wr_id;
    completion.status = dead_ ? IBV_WC_WR_FLUSH_ERR : carry_out(posted);
    dead_ = completion.status != IBV_WC_SUCCESS;
    if (dead_ || (posted.request.send_flags & IBV_SEND_SIGNALED) != 0) return true;
  }
  if (received_.empty()) return false;
  completion = received_.front();
  received_.pop_front();
  return true;
}

ibv_wc_status StrictDevice::carry_out(const Posted& posted) {
  const auto opcode = static_cast<uint32_t>(posted.request.opcode);
  if (opcode == IBV_WR_BIND_MW) return bind(posted);
  if (opcode == IBV_WR_LOCAL_INV) return invalidate(posted.request.invalidate_rkey);
  if (opcode == IBV_WR_RDMA_READ ||
      (opcode == kReadWithInvalidate && traits_.read_with_invalidate)) {
    return read(posted);
  }
  return opcode == IBV_WR_SEND ? IBV_WC_SUCCESS : IBV_WC_LOC_QP_OP_ERR;
}

ibv_wc_status StrictDevice::bind(const Posted& posted) {
  const auto& [handle, key, info] = posted.request.bind_mw;
  const auto window = windows_.find(posted.window_key >> 8);
  const auto region = regions_.find(posted.region_key);
  if (window == windows_.end() || region == regions_.end()) return IBV_WC_MW_BIND_ERR;
  Window& target = window->second;
  const Translation& under = region->second.own;
  const bool type_2 = target.handle.type == IBV_MW_TYPE_2;
  const Range bytes = Range::clamped(info.addr, info.length);
  const bool writes = (info.mw_access_flags & ~unsigned{IBV_ACCESS_REMOTE_READ}) != 0;
  if (target.key != posted.window_key || key == target.key || key >> 8 != target.key >> 8 ||
      (type_2 && (target.bound || bytes.empty())) || !under.bytes.contains(bytes) ||
      (under.access & IBV_ACCESS_MW_BIND) == 0 ||
      (writes && (under.access & IBV_ACCESS_LOCAL_WRITE) == 0) ||
      (traits_.max_binds != 0 && target.binds == traits_.max_binds)) {
    return IBV_WC_MW_BIND_ERR;
  }
  unbind(target);
  target.key = key;
  ++target.binds;
  target.bound = !bytes.empty();
  if (target.bound) {
    translations_[key] = {bytes, info.mw_access_flags, under.region, type_2 ? pair_.qp_num : 0};
  }
  return IBV_WC_SUCCESS;
}

ibv_wc_status StrictDevice::invalidate(uint32_t key) {
  const auto window = windows_.find(key >> 8);
  if (window == windows_.end() || window->second.key != key ||
      window->second.handle.type != IBV_MW_TYPE_2) {
    return IBV_WC_MW_BIND_ERR;
  }
  unbind(window->second);
  return IBV_WC_SUCCESS;
}

ibv_wc_status StrictDevice::read(const Posted& posted) {
  const bool remote = (traits_.capabilities & PINWATCH_DEVICE_REMOTE_SINK) != 0;
  const auto region = regions_.find(posted.piece.lkey);
  if (region == regions_.end() || !region->second.valid ||
      (region->second.own.access & (remote ? IBV_ACCESS_REMOTE_WRITE : IBV_ACCESS_LOCAL_WRITE)) ==
          0 ||
      !region->second.own.bytes.contains(Range::clamped(posted.piece.addr, posted.piece.length))) {
    return IBV_WC_LOC_PROT_ERR;
  }
  offered_.copy(pointer_to<char>(posted.piece.addr), posted.piece.length);
  region->second.valid = posted.request.opcode == IBV_WR_RDMA_READ;
  return IBV_WC_SUCCESS;
}

ibv_wc_status StrictDevice::peer_writes(const void* target, uint32_t rkey, std::string_view bytes) {
  const std::lock_guard guard(mutex_);
  if (dead_) return IBV_WC_RETRY_EXC_ERR;
  const Range range = Range::clamped(address_of(target), bytes.size());
  const auto allows = [&](const Translation& translation) {
    return translation.bytes.contains(range) &&
           (translation.access & IBV_ACCESS_REMOTE_WRITE) != 0 &&
           (translation.pair == 0 || translation.pair == pair_.qp_num);
  };
  const auto region = regions_.find(rkey);
  bool allowed = region != regions_.end() && region->second.valid && allows(region->second.own);
  for (const auto* table : {&translations_, &lingering_}) {
    allowed |= table->contains(rkey) && allows(table->at(rkey));
  }
  dead_ = !allowed || !is_mapped(range.pointer(), range.size());
  if (dead_) return IBV_WC_REM_ACCESS_ERR;
  bytes.copy(static_cast<char*>(range.pointer()), bytes.size());
  return IBV_WC_SUCCESS;
}

void StrictDevice::peer_sends_invalidate(uint32_t rkey) {
  const std::lock_guard guard(mutex_);
  EXPECT_EQ(invalidate(rkey), IBV_WC_SUCCESS);
  ibv_wc& completion = received_.emplace_back();
  completion.opcode = IBV_WC_RECV;
  completion.qp_num = pair_.qp_num;
  completion.wc_flags = IBV_WC_WITH_INV;
  completion.invalidated_rkey = rkey;
}

void StrictDevice::peer_offers(std::string_view bytes, ibv_send_wr& /*read*/) { offered_ = bytes; }

// Like a real one's after an error, its struct goes on saying that it is ready.
void StrictDevice::break_pair() {
  const std::lock_guard guard(mutex_);
  dead_ = true;
}

void StrictDevice::reconnect() {
  const std::lock_guard guard(mutex_);
  dead_ = false;
  send_queue_.clear();
  ++pair_.qp_num;
}

}  // namespace pinwatch::test
