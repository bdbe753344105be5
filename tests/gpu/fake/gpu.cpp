#include "tests/gpu/fake/gpu.h"

#include <sys/stat.h>

#include <filesystem>
#include <set>

namespace pinwatch::test::fake_cuda {

Gpu& gpu() {
  static auto* const only = new Gpu;
  return *only;
}

Block::Block(size_t size, Descriptor imported)
    : bytes(size),
      id(++gpu().last_number),
      is_counted(!imported.valid()),
      file(std::move(imported)) {
  if (is_counted) {
    file = Descriptor(memfd_create("fake GPU memory", MFD_CLOEXEC));
    must(sys::call(SYS_ftruncate, file.get(), bytes) == 0, "making GPU memory");
    gpu().used_bytes += bytes;
  }
  view = map(nullptr, bytes, MAP_SHARED, file.get());
}

// Resizing a shared mapping from nothing maps its pages a second time.
Block::Block(Range on_host) : bytes(on_host.size()), id(++gpu().last_number) {
  map(on_host.pointer(), bytes, MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED);
  view = pointer_to<char>(
      static_cast<uintptr_t>(sys::call(SYS_mremap, on_host.start, 0, bytes, MREMAP_MAYMOVE)));
}

Block::~Block() {
  munmap(view, bytes);
  if (is_counted) gpu().used_bytes -= bytes;
}

// The lowest free address, so that a freed one comes back.
Address Gpu::reserve(size_t bytes) {
  bytes = round_up(bytes, kGranule);
  Address start = addresses.start;
  for (const auto& [taken, size] : reserved) {
    if (taken - start >= bytes) break;
    start = taken + size;
  }
  must(start + bytes <= addresses.end, "reserving GPU addresses");
  reserved[start] = bytes;
  return start;
}

Buffer* Gpu::find(Address address) {
  auto after = buffers.upper_bound(address);
  return after != buffers.begin() && address < (--after)->second.range.end ? &after->second
                                                                           : nullptr;
}

SharedBlock Gpu::new_block(size_t bytes, int device) {
  bytes = round_up(bytes, kGranule);
  if (bytes > kTotalBytes - used_bytes && bytes > free_bytes()) return nullptr;
  auto block = std::make_shared<Block>(bytes);
  block->device = device;
  return block;
}

Buffer& Gpu::add(Range range, Buffer::Kind kind, SharedBlock block, Handle context, Handle owner) {
  uint64_t id = ++last_number;
  if (fake_cuda_controls.keeps_all_buffer_ids ||
      (kind == Buffer::kMapped && fake_cuda_controls.keeps_buffer_ids)) {
    id = former_ids.try_emplace(range.start, id).first->second;
  }
  return buffers[range.start] = {
             range, kind, std::move(block), round_down(range.start, kGranule), id, context, owner};
}

void Gpu::remove(Address start) {
  const Buffer gone = buffers.extract(start).mapped();
  if (gone.kind == Buffer::kPool) in_pools.push_back(gone.block);
  if (gone.kind == Buffer::kGraph) in_graphs.push_back(gone.block);
  if (gone.kind == Buffer::kManaged || gone.kind == Buffer::kHost) {
    map(gone.range.pointer(), gone.block->bytes, kAnonymous | MAP_FIXED, -1, PROT_NONE);
  }
  const auto neighbour = buffers.lower_bound(gone.block_start);
  if (gone.kind != Buffer::kMapped && gone.kind != Buffer::kGraph &&
      (neighbour == buffers.end() || neighbour->second.block != gone.block)) {
    reserved.erase(gone.block_start);
  }
}

void Gpu::remove_if(const std::function<bool(const Buffer&)>& goes) {
  for (auto entry = buffers.begin(); entry != buffers.end();) {
    const Buffer& buffer = (entry++)->second;
    if (goes(buffer)) remove(buffer.range.start);
  }
}

// A block is held also beyond the buffer that lies in it, as the real driver's whole pages are.
std::optional<Pin> Gpu::hold(Range range) {
  Pin pin{.parts = {}, .bytes = range.size()};
  for (Range rest = range; !rest.empty();) {
    auto entry = buffers.lower_bound(rest.start);
    const Buffer* buffer = find(rest.start);
    if (buffer == nullptr && entry != buffers.end() && entry->second.block_start <= rest.start) {
      buffer = &entry->second;
    }
    if (buffer == nullptr) return std::nullopt;
    const Range block = Range::clamped(buffer->block_start, buffer->block->bytes);
    pin.parts.push_back({buffer->block, rest.intersection(block).rebased(block.start, 0)});
    rest = rest.after(block);
  }
  return pin;
}

// Nothing tells us that a dma-buf has been closed, so this looks.
size_t Gpu::free_bytes() {
  std::set<uint64_t> open;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    struct stat facts {};
    if (stat(entry.path().c_str(), &facts) == 0) open.insert(facts.st_ino);
  }
  std::erase_if(dmabufs, [&](const auto& dmabuf) { return !open.contains(dmabuf.first); });
  return kTotalBytes - used_bytes;
}

namespace {

Pin* pinned(std::optional<Pin> pin, int error_if_full) {
  if (!pin) return errno = EFAULT, nullptr;
  if (gpu().pinned_bytes + pin->bytes > fake_cuda_controls.bar_bytes) {
    return errno = error_if_full, nullptr;
  }
  gpu().pinned_bytes += pin->bytes;
  return new Pin(std::move(*pin));
}

Pin* pin(Address address, size_t length) {
  const std::lock_guard guard(gpu().mutex);
  const Buffer* const buffer = gpu().find(address);
  const bool can =
      buffer != nullptr && (fake_cuda_controls.has_peer_memory || buffer->kind >= Buffer::kManaged);
  return pinned(can ? gpu().hold(Range::clamped(address, length)) : std::nullopt, EFAULT);
}

// The parts of a pin that some of its bytes lie in.
Pin part_of(const Pin& whole, Range wanted) {
  Pin pin{.parts = {}, .bytes = wanted.size()};
  size_t start = 0;
  for (const Pin::Part& part : whole.parts) {
    const Range common = wanted.intersection(Range::clamped(start, part.offsets.size()));
    if (!common.empty()) {
      pin.parts.push_back({part.block, common.rebased(start, part.offsets.start)});
    }
    start += part.offsets.size();
  }
  return pin;
}

Pin* attach(int descriptor, uint64_t offset, size_t length) {
  const std::lock_guard guard(gpu().mutex);
  const auto dmabuf = gpu().dmabufs.find(inode_of(descriptor));
  if (dmabuf == gpu().dmabufs.end() || offset + length > dmabuf->second.bytes) {
    return errno = EINVAL, nullptr;
  }
  return pinned(part_of(dmabuf->second, Range::clamped(offset, length)), ENOMEM);
}

void unpin(Pin* pin) {
  const std::lock_guard guard(gpu().mutex);
  gpu().pinned_bytes -= pin->bytes;
  delete pin;
}

void read(const Pin* pin, size_t offset, void* into, size_t length) {
  const std::lock_guard guard(gpu().mutex);
  must(offset + length <= pin->bytes, "reading beyond a registration");
  auto* next = static_cast<char*>(into);
  for (const Pin::Part& part : part_of(*pin, Range::clamped(offset, length)).parts) {
    next = std::copy_n(part.block->view + part.offsets.start, part.offsets.size(), next);
  }
}

bool has(Address address) {
  const std::lock_guard guard(gpu().mutex);
  const Buffer* const buffer = gpu().find(address);
  return buffer != nullptr && buffer->kind < Buffer::kManaged;
}

}  // namespace

Controls fake_cuda_controls{.pin = pin,
                            .attach = attach,
                            .unpin = unpin,
                            .read = read,
                            .has = has,
                            .calls_of_this_thread = [] { return calls; },
                            .questions_of_this_thread = [] { return questions; }};

}  // namespace pinwatch::test::fake_cuda
