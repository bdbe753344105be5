// pinwatch for C++20: owners of the C interface's handles. Each is the size of what it holds, and
// all of it is inline. Failures throw std::system_error, except in the try_ calls.
#ifndef PINWATCH_PINWATCH_HPP
#define PINWATCH_PINWATCH_HPP

#include <pinwatch/pinwatch.h>

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <system_error>
#include <utility>

namespace pinwatch {
inline namespace v1 {
namespace detail {

inline int check(int result, const char* what) {
  if (result < 0) [[unlikely]] {
    throw std::system_error(-result, std::generic_category(), what);
  }
  return result;
}

inline std::error_code code_of(int result) noexcept {
  return result == 0 ? std::error_code() : std::error_code(-result, std::generic_category());
}

template <class T, std::size_t Extent>
std::optional<bool> is_stale(const pinwatch_lease& lease, std::span<T, Extent> buffer) {
  const int result = pinwatch_is_stale(&lease, buffer.data(), buffer.size_bytes());
  if (result == -EOPNOTSUPP) return std::nullopt;
  return check(result, "pinwatch_is_stale") != 0;
}

}  // namespace detail

// Keeps a region registered. It must not outlive its cache.
class Lease {
 public:
  Lease() = default;
  Lease(Lease&& other) noexcept : lease_(std::exchange(other.lease_, {})) {}
  Lease& operator=(Lease&& other) noexcept {
    const pinwatch_lease taken = std::exchange(other.lease_, {});
    release();
    lease_ = taken;
    return *this;
  }
  ~Lease() { release(); }

  void release() noexcept {
    if (lease_.region != nullptr) pinwatch_release(&lease_);
  }

  explicit operator bool() const noexcept { return lease_.region != nullptr; }
  const pinwatch_region* operator->() const noexcept { return lease_.region; }

  // All that the region covers, which may be more than was asked for.
  [[nodiscard]] std::span<std::byte> bytes() const noexcept {
    return {static_cast<std::byte*>(lease_.region->address), lease_.region->length};
  }

  // Empty if no change was seen, but not every one would be.
  template <class T, std::size_t Extent>
  [[nodiscard]] std::optional<bool> is_stale(std::span<T, Extent> buffer) const {
    return detail::is_stale(lease_, buffer);
  }
  [[nodiscard]] const char* why_not_cached() const noexcept {
    return pinwatch_why_not_cached(&lease_);
  }

 private:
  friend class Cache;
  pinwatch_lease lease_{};
};

// Keeps each piece of a buffer registered with a set of domains. It must not outlive its cache. A
// range-based for loop walks the pieces. The first is inside this object, so a move invalidates
// iterators.
class MultiLease {
 public:
  class Iterator {
   public:
    using value_type = pinwatch_piece;
    using difference_type = std::ptrdiff_t;

    Iterator() = default;
    explicit Iterator(const pinwatch_piece* piece) : piece_(piece) {}
    const pinwatch_piece& operator*() const noexcept { return *piece_; }
    const pinwatch_piece* operator->() const noexcept { return piece_; }
    Iterator& operator++() noexcept { return piece_ = piece_->next, *this; }
    Iterator operator++(int) noexcept { return Iterator(std::exchange(piece_, piece_->next)); }
    bool operator==(const Iterator&) const = default;

   private:
    const pinwatch_piece* piece_ = nullptr;
  };

  MultiLease() = default;
  MultiLease(MultiLease&& other) noexcept : lease_(std::exchange(other.lease_, {})) {}
  MultiLease& operator=(MultiLease&& other) noexcept {
    const pinwatch_multi_lease taken = std::exchange(other.lease_, {});
    release();
    lease_ = taken;
    return *this;
  }
  ~MultiLease() { release(); }

  void release() noexcept {
    if (*this) pinwatch_release(&lease_.lease);
  }

  explicit operator bool() const noexcept { return lease_.lease.region != nullptr; }
  // After a failure, the domain whose backend refused, if one did.
  [[nodiscard]] std::uint64_t domains() const noexcept { return lease_.domains; }
  [[nodiscard]] Iterator begin() const noexcept {
    return Iterator(*this ? &lease_.first : nullptr);
  }
  [[nodiscard]] static Iterator end() noexcept { return {}; }

  // These two are as in Lease.
  template <class T, std::size_t Extent>
  [[nodiscard]] std::optional<bool> is_stale(std::span<T, Extent> buffer) const {
    return detail::is_stale(lease_.lease, buffer);
  }
  [[nodiscard]] const char* why_not_cached() const noexcept {
    return pinwatch_why_not_cached(&lease_.lease);
  }

 private:
  friend class Cache;
  pinwatch_multi_lease lease_{};
};

struct Completion {
  std::uint64_t cookie = 0;
  std::error_code error;
  MultiLease lease;  // empty after an error
};

class Cache {
 public:
  static constexpr pinwatch_cache_options defaults() {
    pinwatch_cache_options options{};
    options.size = sizeof(options);
    return options;
  }

  explicit Cache(ibv_pd* domain, const pinwatch_cache_options& options = defaults())
      : Cache(pinwatch_cache_open_verbs, domain, options) {}
  explicit Cache(const pinwatch_backend& backend,
                 const pinwatch_cache_options& options = defaults())
      : Cache(pinwatch_cache_open, &backend, options) {}
  static Cache over_io_uring(int ring, const pinwatch_cache_options& options = defaults()) {
    return {pinwatch_cache_open_io_uring, ring, options};
  }
  static Cache over_libfabric(fid_domain* domain, const fi_info* info, fid_ep* endpoint = nullptr,
                              const pinwatch_cache_options& options = defaults()) {
    const auto open = [&](fid_domain* first, const pinwatch_cache_options* given,
                          pinwatch_cache** opened) {
      return pinwatch_cache_open_libfabric(first, info, endpoint, given, opened);
    };
    return {open, domain, options};
  }
  // The last two arguments are those of pinwatch_chunk_options.
  static Cache without_domains(const pinwatch_cache_options& options = defaults(),
                               std::size_t chunk_bytes = 0, unsigned threads = 0) {
    const auto open = [](const pinwatch_chunk_options& chunks, const pinwatch_cache_options* given,
                         pinwatch_cache** opened) {
      return pinwatch_cache_open_empty(given, &chunks, opened);
    };
    return {open, pinwatch_chunk_options{sizeof(pinwatch_chunk_options), chunk_bytes, threads},
            options};
  }

  // Each returns the domain's number.
  int add_domain(ibv_pd* domain) { return added(pinwatch_add_domain_verbs(get(), domain)); }
  int add_domain(const pinwatch_backend& backend) {
    return added(pinwatch_add_domain(get(), &backend));
  }
  int add_domain(fid_domain* domain, const fi_info* info, fid_ep* endpoint = nullptr) {
    return added(pinwatch_add_domain_libfabric(get(), domain, info, endpoint));
  }
  int add_io_uring(int ring) { return added(pinwatch_add_domain_io_uring(get(), ring)); }
  void remove_domain(int domain) {
    detail::check(pinwatch_remove_domain(get(), domain), "pinwatch_remove_domain");
  }

  template <class T, std::size_t Extent>
  [[nodiscard]] Lease acquire(std::span<T, Extent> buffer, std::uint32_t access = 0) {
    Lease lease;
    detail::check(
        pinwatch_acquire(get(), buffer.data(), buffer.size_bytes(), access, &lease.lease_),
        "pinwatch_acquire");
    return lease;
  }

  // Options with a mask of enum pinwatch_acquire_flag, such as PINWATCH_WHILE_LEASED.
  static pinwatch_acquire_options with(std::uint64_t flags) noexcept {
    pinwatch_acquire_options options{};
    options.size = sizeof(options);
    options.flags = flags;
    return options;
  }

  template <class T, std::size_t Extent>
  [[nodiscard]] Lease acquire(std::span<T, Extent> buffer, std::uint32_t access,
                              const pinwatch_acquire_options& options) {
    Lease lease;
    detail::check(pinwatch_acquire_ex(get(), buffer.data(), buffer.size_bytes(), access, &options,
                                      &lease.lease_),
                  "pinwatch_acquire_ex");
    return lease;
  }

  // On failure the lease is empty.
  template <class T, std::size_t Extent>
  [[nodiscard]] Lease try_acquire(std::span<T, Extent> buffer, std::uint32_t access,
                                  std::error_code& error) noexcept {
    Lease lease;
    error = detail::code_of(
        pinwatch_acquire(get(), buffer.data(), buffer.size_bytes(), access, &lease.lease_));
    return lease;
  }

  template <class T, std::size_t Extent>
  [[nodiscard]] MultiLease acquire_multi(std::span<T, Extent> buffer, std::uint32_t access,
                                         std::uint64_t domains = PINWATCH_ALL_DOMAINS,
                                         const pinwatch_acquire_options* options = nullptr) {
    MultiLease lease;
    detail::check(pinwatch_acquire_multi(get(), buffer.data(), buffer.size_bytes(), access, domains,
                                         options, &lease.lease_),
                  "pinwatch_acquire_multi");
    return lease;
  }

  // `flags` is a mask of enum pinwatch_acquire_flag. On failure the lease is empty.
  template <class T, std::size_t Extent>
  [[nodiscard]] MultiLease try_acquire_multi(std::span<T, Extent> buffer, std::uint32_t access,
                                             std::uint64_t domains, std::uint64_t flags,
                                             std::error_code& error) noexcept {
    MultiLease lease;
    const pinwatch_acquire_options options = with(flags);
    error = detail::code_of(pinwatch_acquire_multi(get(), buffer.data(), buffer.size_bytes(),
                                                   access, domains, &options, &lease.lease_));
    return lease;
  }

  template <class T, std::size_t Extent>
  void start_acquire(std::span<T, Extent> buffer, std::uint32_t access, std::uint64_t domains,
                     std::uint64_t cookie) {
    detail::check(pinwatch_start_acquire(get(), buffer.data(), buffer.size_bytes(), access, domains,
                                         nullptr, cookie),
                  "pinwatch_start_acquire");
  }

  template <class T, std::size_t Extent>
  [[nodiscard]] std::error_code try_start_acquire(std::span<T, Extent> buffer, std::uint32_t access,
                                                  std::uint64_t domains,
                                                  std::uint64_t cookie) noexcept {
    return detail::code_of(pinwatch_start_acquire(get(), buffer.data(), buffer.size_bytes(), access,
                                                  domains, nullptr, cookie));
  }

  // Returns whether an unread request had the cookie.
  bool cancel(std::uint64_t cookie) {
    const int result = pinwatch_cancel(get(), cookie);
    return result != -ENOENT && detail::check(result, "pinwatch_cancel") == 0;
  }

  // It never waits.
  [[nodiscard]] std::optional<Completion> read_completion() {
    pinwatch_completion read{};
    if (detail::check(pinwatch_read_completions(get(), &read, 1), "pinwatch_read_completions") ==
        0) {
      return std::nullopt;
    }
    Completion completion{read.cookie, detail::code_of(read.status), {}};
    completion.lease.lease_ = read.lease;
    return completion;
  }
  [[nodiscard]] int completion_descriptor() {
    return detail::check(pinwatch_completion_fd(get()), "pinwatch_completion_fd");
  }

  template <class T, std::size_t Extent>
  void invalidate(std::span<T, Extent> buffer) {
    detail::check(pinwatch_invalidate(get(), buffer.data(), buffer.size_bytes()),
                  "pinwatch_invalidate");
  }
  void progress() { detail::check(pinwatch_progress(get()), "pinwatch_progress"); }
  [[nodiscard]] int progress_descriptor() {
    return detail::check(pinwatch_progress_fd(get()), "pinwatch_progress_fd");
  }
  void fence() { detail::check(pinwatch_fence(get()), "pinwatch_fence"); }
  void flush() { detail::check(pinwatch_flush(get()), "pinwatch_flush"); }

  // The destructor closes too, but leaves a cache open if that fails.
  void close() {
    detail::check(pinwatch_cache_close(get()), "pinwatch_cache_close");
    static_cast<void>(handle_.release());
  }

  [[nodiscard]] pinwatch_stats stats() const {
    pinwatch_stats stats{};
    stats.size = sizeof(stats);
    detail::check(pinwatch_cache_stats(get(), &stats), "pinwatch_cache_stats");
    return stats;
  }

  [[nodiscard]] pinwatch_cache* get() const noexcept { return handle_.get(); }

 private:
  struct Close {
    void operator()(pinwatch_cache* cache) const noexcept { pinwatch_cache_close(cache); }
  };

  static int added(int result) { return detail::check(result, "adding a domain"); }

  template <class Open, class Device>
  Cache(Open open, Device device, const pinwatch_cache_options& options) {
    pinwatch_cache* opened = nullptr;
    detail::check(open(device, &options, &opened), "opening a cache");
    handle_.reset(opened);
  }

  std::unique_ptr<pinwatch_cache, Close> handle_;
};

// It must not outlive its notifier.
class Watch {
 public:
  Watch() = default;
  Watch(Watch&& other) noexcept
      : notifier_(std::exchange(other.notifier_, nullptr)), cookie_(other.cookie_) {}
  Watch& operator=(Watch&& other) noexcept {
    pinwatch_notifier* const taken = std::exchange(other.notifier_, nullptr);
    reset();
    notifier_ = taken;
    cookie_ = other.cookie_;
    return *this;
  }
  ~Watch() { reset(); }

  void reset() noexcept {
    if (notifier_ != nullptr) pinwatch_unwatch(std::exchange(notifier_, nullptr), cookie_);
  }

  // Whether the range has the pages that it had. False for an empty watch.
  [[nodiscard]] bool valid() const noexcept { return pinwatch_valid(notifier_, cookie_) == 1; }
  [[nodiscard]] std::uint64_t cookie() const noexcept { return cookie_; }

 private:
  friend class Notifier;
  Watch(pinwatch_notifier* notifier, std::uint64_t cookie) : notifier_(notifier), cookie_(cookie) {}

  pinwatch_notifier* notifier_ = nullptr;
  std::uint64_t cookie_ = 0;
};

class Notifier {
 public:
  Notifier() {
    pinwatch_notifier* opened = nullptr;
    detail::check(pinwatch_notifier_open(&opened), "pinwatch_notifier_open");
    handle_.reset(opened);
  }

  template <class T, std::size_t Extent>
  [[nodiscard]] Watch watch(std::span<T, Extent> buffer, std::uint64_t cookie) {
    detail::check(pinwatch_watch(get(), buffer.data(), buffer.size_bytes(), cookie),
                  "pinwatch_watch");
    return {get(), cookie};
  }

  // Returns the part of `events` that it filled.
  std::span<pinwatch_event> read(std::span<pinwatch_event> events) {
    const int count =
        detail::check(pinwatch_read(get(), events.data(), events.size()), "pinwatch_read");
    return events.first(static_cast<std::size_t>(count));
  }

  [[nodiscard]] std::uint64_t generation() const noexcept { return pinwatch_generation(get()); }
  [[nodiscard]] int descriptor() const noexcept { return pinwatch_notifier_fd(get()); }
  [[nodiscard]] pinwatch_notifier* get() const noexcept { return handle_.get(); }

 private:
  struct Close {
    void operator()(pinwatch_notifier* notifier) const noexcept {
      pinwatch_notifier_close(notifier);
    }
  };

  std::unique_ptr<pinwatch_notifier, Close> handle_;
};

}  // namespace v1
}  // namespace pinwatch
#endif
