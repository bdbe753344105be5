#include "tools/analysis/stack.h"

#include <algorithm>
#include <array>

#include "base/loader/loader.h"

namespace pinwatch::tool {
namespace {

// The further down, the nearer to the user.
enum class Owner : uint8_t { kSystem, kMiddleware, kInterpreter, kUser };

// Each is the start of a file's name. A wheel puts a hash between that and ".so".
constexpr std::array kLibc{"libc.so", "libc-2.", "libpthread", "ld-linux", "ld-2."};
constexpr std::array kSystemLibraries{
    "libstdc++",   "libc++",      "libgcc_s",     "libgfortran", "libc_malloc_debug", "libjemalloc",
    "libmimalloc", "libtcmalloc", "libtbbmalloc", "libasan",     "libibverbs",        "libmlx5",
    "libefa",      "liburing",    "libcuda.",     "libcudart"};
constexpr std::array kMiddleware{
    "libmpi.",     "libmpi_",     "libmpi-",     "libmpich", "libmpifort", "libmpicxx",
    "libopen-pal", "libopen-rte", "libopen_mpi", "libmca_",  "mca_",       "libpmix",
    "liboshmem",   "libucp",      "libuct",      "libucs",   "libucm",     "libucc",
    "libhcoll",    "libfabric",   "libpsm",      "libnccl",  "librccl",    "librdmacm"};
constexpr std::array kInterpreters{"python", "libpython", "libffi", "libjvm", "libnode"};
// The runtime is often linked into the program, so only these names show where its frames end.
constexpr auto kRuntimeCalls = std::to_array<std::string_view>(
    {"cudaFree", "cudaFreeAsync", "cudaFreeHost", "cudaDeviceReset", "cudaIpcCloseMemHandle",
     "cudaLibraryUnload", "cudaMemPoolTrimTo", "cudaMemPoolDestroy", "cudaDeviceGraphMemTrim",
     "cudaDestroyExternalMemory", "cudaGraphicsUnmapResources", "cudaGraphicsUnregisterResource"});
// Each is a part of a path.
constexpr std::array kSystemHeaders{"/usr/include/",  "/include/infiniband/",
                                    "/include/rdma/", "/include/liburing",
                                    "/include/c++/",  "include/pinwatch/"};
constexpr std::array kInterpreterFiles{"/lib/python3", "/lib64/python3", "<frozen "};

bool is_among(const Frame& frame, std::span<const char* const> starts) {
  const std::string_view name = file_name_in(frame.module);
  return std::ranges::any_of(starts, [&](const char* start) { return name.starts_with(start); });
}

bool has_any(std::string_view path, std::span<const char* const> parts) {
  return std::ranges::any_of(
      parts, [&](const char* part) { return path.find(part) != std::string_view::npos; });
}

Owner owner_of(const Frame& frame) {
  // libfabric names a provider that it loads like "libverbs-fi.so".
  if (is_among(frame, kMiddleware) || frame.module.ends_with("-fi.so")) return Owner::kMiddleware;
  if (is_among(frame, kLibc) || is_among(frame, kSystemLibraries) ||
      has_any(frame.file, kSystemHeaders)) {
    return Owner::kSystem;
  }
  const bool is_generated = frame.module.empty();
  return is_among(frame, kInterpreters) ||
                 (is_generated && frame.function.empty() && frame.file.empty()) ||
                 has_any(is_generated ? frame.file : frame.module, kInterpreterFiles)
             ? Owner::kInterpreter
             : Owner::kUser;
}

// UCX and Open MPI patch glibc, so their munmap stands between the hook and whoever has called it.
bool is_a_patch(std::span<const Frame> frames, size_t index) {
  const Frame& frame = frames[index];
  const bool may_intercept = index == 0 || frame.function.find("intercept_") != std::string::npos;
  return index + 1 < frames.size() &&
         (is_among(frame, std::array{"libucm"}) ||
          (may_intercept && is_among(frame, std::array{"libopen-pal"})));
}

std::string_view runtime_call_in(const Frame& frame) {
  const auto* known = std::ranges::find(
      kRuntimeCalls, std::string_view(frame.function).substr(0, frame.function.find('_')));
  return known != kRuntimeCalls.end() ? *known : "";
}

// In a stripped program _start has no name, and without libdw nothing has.
bool ends_in_start_up(std::span<const Frame> frames) {
  if (frames.size() < 2) return false;
  const Frame& last = frames.back();
  const Frame& callee = frames[frames.size() - 2];
  return is_among(last, kLibc) || last.function == "_start" ||
         (last.function.empty() && is_among(callee, kLibc) &&
          (callee.function.empty() || callee.function.starts_with("__libc_start")));
}

}  // namespace

std::string bounded_name(std::string_view name) {
  size_t length = std::min<size_t>(name.size(), 4096);
  while (length != 0 && length < name.size() && (name[length] & 0xc0) == 0x80) --length;
  return std::string(name.substr(0, length));
}

Stack::Stack(std::vector<Frame> frames) {
  while (ends_in_start_up(frames)) frames.pop_back();
  if (frames.empty()) return;
  shared_ = std::make_shared<Shared>();
  const auto runtime = std::ranges::find_if(
      frames, [](const Frame& frame) { return !runtime_call_in(frame).empty(); });
  if (runtime != frames.end()) {
    shared_->runtime_call = runtime_call_in(*runtime);
    shared_->site = std::min(static_cast<size_t>(runtime - frames.begin()) + 1, frames.size() - 1);
  }
  Owner nearest = Owner::kSystem;
  for (size_t index = shared_->site; index < frames.size() && nearest != Owner::kUser; ++index) {
    const Owner owner = is_a_patch(frames, index) ? Owner::kSystem : owner_of(frames[index]);
    if (owner <= nearest) continue;
    shared_->is_middlewares |= owner == Owner::kMiddleware;
    shared_->site = index;
    nearest = owner;
  }
  // A library has another address in each process, but the same offsets.
  const Frame& site = frames[shared_->site];
  if (site.line != 0) {
    shared_->site_number = mixed(static_cast<uint64_t>(site.line), site.file);
  } else if (site.module.empty() && !site.function.empty()) {
    shared_->site_number = mixed(mixed(0, site.function), site.file);
  } else {
    shared_->site_number = mixed(site.offset, site.module);
  }
  shared_->frames = std::move(frames);
}

std::span<const Frame> Stack::frames() const {
  return empty() ? std::span<const Frame>() : shared_->frames;
}

const Frame* Stack::call_site() const {
  return empty() ? nullptr : &shared_->frames[shared_->site];
}

std::string_view Stack::middleware() const {
  if (!is_middlewares()) return {};
  for (const Frame& frame : frames().first(shared_->site + 1)) {
    if (is_among(frame, std::array{"libucp", "libuct", "libucs"})) return "UCX";
    if (is_among(frame, std::array{"libfabric"}) || frame.module.ends_with("-fi.so")) {
      return "libfabric";
    }
    if (is_among(frame, std::array{"libopen-pal", "libopen_mpi", "mca_"})) return "Open MPI";
    if (is_among(frame, std::array{"libnccl", "librccl"})) return "NCCL";
  }
  return "a middleware";
}

bool Stack::is_through_mpi() const {
  return std::ranges::any_of(frames(), [](const Frame& frame) {
    return is_among(frame, std::array{"libmpi", "libopen_mpi", "mca_"});
  });
}

bool Stack::is_through_ucp() const {
  return !empty() && std::ranges::any_of(frames().first(shared_->site + 1), [](const Frame& frame) {
    return is_among(frame, std::array{"libucp"});
  });
}

Allocator Stack::allocator() const {
  Allocator found = Allocator::kNone;
  for (const Frame& frame : frames().first(empty() ? 0 : shared_->site)) {
    if (is_among(frame, std::array{"libjemalloc"})) return Allocator::kJemalloc;
    if (is_among(frame, std::array{"libmimalloc"})) return Allocator::kMimalloc;
    if (is_among(frame, std::array{"libtcmalloc"})) return Allocator::kTcmalloc;
    if (is_among(frame, kLibc)) found = Allocator::kGlibc;
  }
  return found;
}

std::vector<Frame> Stack::from_call_site() const {
  std::vector<Frame> kept;
  if (empty()) return kept;
  const bool is_interpreted = std::ranges::any_of(frames(), [](const Frame& frame) {
    return frame.module.empty() && owner_of(frame) == Owner::kUser;
  });
  for (const Frame& frame : frames().subspan(shared_->site)) {
    if (!is_interpreted || owner_of(frame) != Owner::kInterpreter) kept.push_back(frame);
    if (frame.function == "main") break;
  }
  return kept;
}

const Stack& StackCache::add(uint64_t number, Stack stack) {
  if (bytes_ > size_t{32} << 20) {
    stacks_.clear();
    bytes_ = 0;
  }
  bytes_ += 2 * sizeof(Frame);  // for the table's and the stack's own
  for (const Frame& frame : stack.frames()) {
    bytes_ += sizeof(frame) + frame.module.size() + frame.function.size() + frame.file.size();
  }
  return stacks_[number] = std::move(stack);
}

}  // namespace pinwatch::tool
