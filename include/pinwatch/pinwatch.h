/* pinwatch: a memory registration cache that is never stale, and the notifier under it.
 *
 * Installed as <pinwatch/pinwatch.h>, linked as -lpinwatch. Ranges are half-open. A function that
 * can fail returns a negative errno value. Every function may be called from any thread. A struct
 * that starts with `size` takes its own sizeof there; a zero field means the default; a larger
 * struct than the library knows, with a non-zero tail, gives -E2BIG. */
#ifndef PINWATCH_PINWATCH_H
#define PINWATCH_PINWATCH_H

#include <stddef.h>
#include <stdint.h>

/* The call of a hit skips the jump through the procedure linkage table. */
#if defined(__GNUC__) && __GNUC__ >= 6 && !defined(__clang__)
#define PINWATCH_DIRECT __attribute__((noplt))
#else
#define PINWATCH_DIRECT
#endif

/* The version of these headers. A function that came with 0.3 has that as its symbol version. */
#define PINWATCH_VERSION_MAJOR 0
#define PINWATCH_VERSION_MINOR 3
#define PINWATCH_VERSION_PATCH 0
#define PINWATCH_MAKE_VERSION(major, minor, patch) ((major) << 16 | (minor) << 8 | (patch))
#define PINWATCH_VERSION \
  PINWATCH_MAKE_VERSION(PINWATCH_VERSION_MAJOR, PINWATCH_VERSION_MINOR, PINWATCH_VERSION_PATCH)

#ifdef __cplusplus
extern "C" {
#endif

/* The PINWATCH_VERSION of the library that the program runs with. */
int pinwatch_version(void);

/* Sends pinwatch's messages to `log` in place of stderr, or back there if it is NULL. A message is
 * one line with no newline. `log` runs on any thread, one call at a time, and must not call
 * pinwatch. Once this has returned, the previous callback no longer runs. */
void pinwatch_set_log(void (*log)(void* context, const char* message), void* context);

/* The monitoring mode: how this process watches memory. */

enum pinwatch_feature {
  PINWATCH_HAS_HOOKS = 1,      /* the hooks are in glibc's code, and test calls reach them */
  PINWATCH_HAS_KERNEL = 2,     /* userfaultfd or the module reports unmaps and discards */
  PINWATCH_ALWAYS_PROBES = 4,  /* every hit asks the kernel first */
  PINWATCH_HAS_MEMBARRIER = 8, /* a hit needs no memory fence */
  PINWATCH_REBOUND = 16,       /* never set: the way of loading makes no difference */
  PINWATCH_HAS_MODULE = 32,    /* the kernel module sees every loss of a page, by any route */
  PINWATCH_HAS_GPU = 64,       /* PINWATCH_GPU or a cache has turned the GPU source on */
  /* That source is on, and no code is known to free GPU memory past its hooks. Freed memory is
   * then deregistered before the call returns. A hit asks the GPU's driver either way. */
  PINWATCH_HAS_GPU_HOOKS = 128
};

/* A mask of enum pinwatch_feature. It starts the sources, as opening a notifier or a cache does.
 * All of those give -EINVAL, and log the reason, if a PINWATCH_ variable has a bad value.
 * They give -ENODEV in the same way if PINWATCH_SOURCES=module cannot be met. It does not put in
 * the hooks that a cache has refused by PINWATCH_NO_HOOKS. */
int pinwatch_features(void);

/* Notifier: tells when a watched range stops being backed by the pages that it had. */

typedef struct pinwatch_notifier pinwatch_notifier;

enum pinwatch_cause {
  PINWATCH_UNMAPPED = 1,
  PINWATCH_REPLACED = 2,  /* something else was mapped over it */
  PINWATCH_DISCARDED = 4, /* still mapped, but its pages were dropped */
  PINWATCH_MOVED = 8,
  PINWATCH_FREED = 16, /* only of GPU memory: free() of host memory is an unmap or nothing */
  PINWATCH_REQUESTED = 32
};

enum pinwatch_source {
  PINWATCH_FROM_HOOK = 1,
  PINWATCH_FROM_KERNEL = 2,
  PINWATCH_FROM_CALLER = 4,
  PINWATCH_FROM_DRIVER = 8 /* a GPU's driver was asked, and the buffer had gone */
};

struct pinwatch_event {
  uint64_t cookie;
  uint64_t start, end;      /* covers every changed byte, within the watched range */
  uint32_t causes, sources; /* bit masks: one event can stand for several changes */
  uint64_t reserved[2];
};

int pinwatch_notifier_open(pinwatch_notifier** notifier);
void pinwatch_notifier_close(pinwatch_notifier* notifier);

/* Watches may overlap. -EEXIST: the cookie is in use. -EFAULT: part of the range is not mapped.
 * -EOPNOTSUPP: no source can watch this memory. A watch has at most one unread event, which later
 * changes widen, so none is ever dropped. What is later mapped in place of lost bytes may go
 * unwatched: unwatch, and watch again. */
int pinwatch_watch(pinwatch_notifier* notifier, const void* address, size_t length,
                   uint64_t cookie);
/* Drops the watch's unread event too. -ENOENT: no such cookie. */
int pinwatch_unwatch(pinwatch_notifier* notifier, uint64_t cookie);

/* 1 if the watched range has the pages that it had at pinwatch_watch, 0 if it may not. Unlike the
 * generation, it also holds while another thread is still inside the call that changes them.
 * Without the kernel module it is always 0 for shared memory and files, which another process can
 * truncate with no event. */
int pinwatch_valid(pinwatch_notifier* notifier, uint64_t cookie);
/* Differs from every earlier value once the call that changed a watched range has returned. */
uint64_t pinwatch_generation(pinwatch_notifier* notifier);
/* Returns the number of events written, 0 if there is none. Never waits for a new one. */
int pinwatch_read(pinwatch_notifier* notifier, struct pinwatch_event* events, size_t capacity);
/* Readable, for poll or epoll, while an event is unread. */
int pinwatch_notifier_fd(const pinwatch_notifier* notifier);

/* Makes pinwatch the memory monitor of libfabric's own cache. Call it before fi_domain. -ELIBACC:
 * there is no libfabric 1.13 or later. -EBUSY: it has a cache, or another monitor, already.
 * -EOPNOTSUPP: the machine has an Omni-Path card, whose opx provider never asks the monitor. */
int pinwatch_attach_libfabric(void);

/* Cache: hands out registrations that are backed by the pages now mapped at an address. */

typedef struct pinwatch_cache pinwatch_cache;
struct ibv_pd;
struct fi_info;
struct fid_domain;
struct fid_ep;

/* The values of enum ibv_access_flags. 0 is local read. */
enum pinwatch_access {
  PINWATCH_LOCAL_WRITE = 1,
  PINWATCH_REMOTE_WRITE = 2, /* implies local write */
  PINWATCH_REMOTE_READ = 4,
  PINWATCH_REMOTE_ATOMIC = 8, /* implies local write */
  /* A region has these two only if they were asked for. */
  PINWATCH_WINDOW_BIND = 16,
  PINWATCH_RELAXED_ORDERING = 1 << 20
};

enum pinwatch_kind {
  PINWATCH_KIND_PINNED = 0, /* pinned, watched and cached */
  PINWATCH_KIND_ODP,        /* paged on demand, and cached */
  /* Pinned for one lease, and deregistered by its release. Meanwhile requests inside its bytes may
   * share it, so release it before anybody truncates that memory. */
  PINWATCH_KIND_UNCACHED
};

enum pinwatch_memory {
  PINWATCH_MEMORY_HOST = 0, /* also anything else, in a cache that does not cache GPU memory */
  PINWATCH_MEMORY_CUDA,
  PINWATCH_MEMORY_CUDA_MANAGED, /* paged on demand, or not cached */
  /* pinwatch does not recognise these. They come only from pinwatch_acquire_options. */
  PINWATCH_MEMORY_ROCM,
  PINWATCH_MEMORY_LEVEL_ZERO,
  PINWATCH_MEMORY_NEURON
};

/* The library allocates it, so it can grow. */
struct pinwatch_region {
  void* address;
  size_t length;
  uint32_t access;
  uint32_t lkey, rkey;
  /* The backend's own, and the place for wider keys: a struct ibv_mr * for verbs, and a
   * struct fid_mr * for libfabric. */
  void* handle;
  void* argument;  /* from the pinwatch_acquire_ex that registered it */
  uint32_t kind;   /* enum pinwatch_kind */
  uint32_t memory; /* enum pinwatch_memory */
  int32_t device;  /* for GPU memory, the GPU's ordinal */
  /* -1, or during register_range a dma-buf that has `address` at this offset. The backend must not
   * close it. */
  int32_t dmabuf_fd;
  uint64_t dmabuf_offset;
};

/* The callbacks run on any thread, possibly at once, never inside a hook and never under a lock
 * that a hook needs: they may allocate, free, map and unmap. They must return, and not throw. */
struct pinwatch_backend {
  size_t size;
  void* context;
  /* Fills in the two keys and the handle. A key may stay 0. Any other rkey goes into quarantine
   * when it is deregistered, so leave it 0 if it is always the same. -ENOMEM and -EAGAIN make the
   * cache evict and retry, and for GPU memory so does -EFAULT. */
  int (*register_range)(void* context, struct pinwatch_region* region);
  /* On failure the region stays counted and is tried again; fence and close report the error. */
  int (*deregister)(void* context, const struct pinwatch_region* region);
  /* Optional. Non-zero if the device can page on demand with these rights. register_range is then
   * also given regions of PINWATCH_KIND_ODP, and must not pin them. */
  int (*supports_odp)(void* context, uint32_t access);
  /* Optional. Starts to page in part of an ODP region. After -EOPNOTSUPP it is not called again. */
  int (*prefetch)(void* context, const struct pinwatch_region* region, const void* address,
                  size_t length);
  /* Non-zero if an ODP region may have the address NULL and the length SIZE_MAX. */
  uint64_t has_implicit_odp;
};

enum pinwatch_odp {
  PINWATCH_ODP_FALLBACK = 0,
  PINWATCH_ODP_OFF,
  PINWATCH_ODP_PREFER,
  PINWATCH_ODP_COVER /* a few vast regions, whose keys outlive any unmap */
};

enum pinwatch_transport {
  PINWATCH_TRANSPORT_RC = 1,
  PINWATCH_TRANSPORT_UC = 2,
  PINWATCH_TRANSPORT_UD = 4,
  PINWATCH_TRANSPORT_XRC = 8,
  PINWATCH_TRANSPORT_SRQ = 16 /* with any of the others: receives go through a shared queue */
};

enum pinwatch_cache_flag {
  /* Also caches pinned mappings of files on a disk. The caller knows that their pages stay in the
   * page cache: nobody writes to them with O_DIRECT, and no other process or machine changes them.
   * With the kernel module it matters only for shared mappings that the device may write to. */
  PINWATCH_CACHE_DISK_FILES = 1,
  /* A miss registers only the pages asked for, widened to the alignment. On a GPU it then does not
   * register the whole allocation. */
  PINWATCH_NO_MERGING = 2,
  /* Invalidates a region when a hooked mprotect takes write access away, so that a later acquire
   * fails where a registration would. */
  PINWATCH_FOLLOW_MPROTECT = 4,
  /* Also caches the memory of NVIDIA's GPUs, as PINWATCH_GPU=cuda makes every cache do. This has
   * run only against a fake driver. With PINWATCH_ODP_COVER it gives -EINVAL. */
  PINWATCH_CACHE_CUDA = 8,
  /* Also keeps idle pinned regions of shared memory: a memfd, /dev/shm, hugetlbfs, System V or
   * MAP_SHARED | MAP_ANONYMOUS. The caller knows that nobody opens it with O_TRUNC, and that no
   * other process truncates it or punches a hole in it. The kernel module makes it unnecessary. */
  PINWATCH_CACHE_SHARED_MEMORY = 16,
  /* The backends are called only inside the caller's own calls on this cache and its leases, on the
   * calling thread. pinwatch_progress does what pinwatch's threads would. It allows no grants. */
  PINWATCH_MANUAL_PROGRESS = 32,
  /* This cache does not put the hooks into glibc's code, so it caches only what the kernel source
   * watches. Hooks that are there already, or that a later open puts in, serve it too. */
  PINWATCH_NO_HOOKS = 64,
  /* Each request with a remote right gets PINWATCH_WHILE_LEASED, so no key that a peer was given
   * outlives its leases. Requests with local rights are cached. */
  PINWATCH_REMOTE_WHILE_LEASED = 128
};

struct pinwatch_cache_options {
  size_t size;
  size_t max_regions; /* idle regions are evicted to stay within these two; no lease is refused */
  size_t max_pinned_bytes; /* by default, all such caches of the process share one budget */
  /* Retires an idle region that has remote rights, or that is pinned under a finite RLIMIT_MEMLOCK.
   * Default: 10 s. UINT32_MAX: never. */
  uint32_t idle_ms;
  uint32_t odp; /* enum pinwatch_odp */
  /* A power of two. Cached regions are widened to it where the extra pages can be watched and
   * registered. Default: the page size. */
  size_t alignment;
  /* No region is merged or aligned beyond it, and a larger request is not cached. Default: none. */
  size_t max_region_bytes;
  /* Verbs: a mask of enum pinwatch_transport. ODP is used only if all of them have it. Default: RC.
   */
  uint64_t odp_transports;
  /* An rkey that has stopped working is not used again within this time. An rkey of 0 counts
   * as none. Default: 10 s. UINT64_MAX: no quarantine. */
  uint64_t quarantine_ms;
  uint64_t flags; /* a mask of enum pinwatch_cache_flag */
  /* As max_pinned_bytes, for GPU memory, which counts against this limit alone. Default: 64 GiB. */
  size_t max_gpu_bytes;
};

struct pinwatch_lease {
  const struct pinwatch_region* region;
  uintptr_t opaque[2];
};

/* `options` may be NULL. */
int pinwatch_cache_open(const struct pinwatch_backend* backend,
                        const struct pinwatch_cache_options* options, pinwatch_cache** cache);
int pinwatch_cache_open_verbs(struct ibv_pd* pd, const struct pinwatch_cache_options* options,
                              pinwatch_cache** cache);
/* Registers fixed buffers with a ring that has none, and owns its buffer table until it is closed.
 * A region's lkey is its buffer index. The ring must outlive the cache. One that has
 * IORING_SETUP_SINGLE_ISSUER or is still disabled gives the cache PINWATCH_MANUAL_PROGRESS. */
int pinwatch_cache_open_io_uring(int ring_fd, const struct pinwatch_cache_options* options,
                                 pinwatch_cache** cache);
/* Registers with fi_mr_regattr. `info` is what the domain was opened with, and is read only during
 * this call. With FI_MR_ENDPOINT each region is bound to `endpoint`, which must be enabled, and
 * otherwise that may be NULL. Both must outlive the cache. -EOPNOTSUPP: the domain has FI_MR_RAW,
 * or the cache lacks PINWATCH_MANUAL_PROGRESS and the domain has FI_THREAD_DOMAIN, or
 * FI_MR_ENDPOINT with FI_THREAD_COMPLETION. -EBUSY: the provider is cxi, and
 * pinwatch_attach_libfabric was not called before fi_domain. On cxi it turns the domain's cache of
 * keys off. pinwatch_acquire_multi gives the descriptors and the 64-bit keys. The rkey of a
 * pinwatch_region is 0 if the provider's key needs more than 32 bits. */
int pinwatch_cache_open_libfabric(struct fid_domain* domain, const struct fi_info* info,
                                  struct fid_ep* endpoint,
                                  const struct pinwatch_cache_options* options,
                                  pinwatch_cache** cache);
/* Cancels the background requests whose completions are unread, and deregisters everything. -EBUSY,
 * with the cache left open, while a lease is held or a pool of grants is open. It also stays open
 * if the backend fails to deregister. Those requests then complete with -EAGAIN. To abandon leases,
 * call pinwatch_remove_domain instead, after which the backend is never called again. */
int pinwatch_cache_close(pinwatch_cache* cache);

/* The region covers the range, has every right asked for and no remote right that was not, unless
 * a libfabric provider adds one.
 * It may be larger than the range, so its rkey reaches neighbouring bytes. It stays registered
 * until pinwatch_release. -EINVAL: an empty or wrapping range, or unknown rights. -EFAULT: part
 * of the range is not mapped. -ENOKEY: the backend gives only keys that are in quarantine. Failure
 * zeroes the lease. */
PINWATCH_DIRECT int pinwatch_acquire(pinwatch_cache* cache, const void* address, size_t length,
                                     uint32_t access, struct pinwatch_lease* lease);

enum pinwatch_acquire_flag {
  PINWATCH_LOOKUP_ONLY = 1,  /* -ENOENT in place of a registration */
  PINWATCH_BYPASS_CACHE = 2, /* registers exactly these bytes, for this lease alone */
  PINWATCH_PREFETCH = 4,     /* if the region is ODP, asks the device to page these bytes in */
  /* Only for pinwatch_acquire_multi: -EAGAIN in place of registering, or of waiting for a
   * registration. It starts none. */
  PINWATCH_NO_WAIT = 8,
  /* In place of ibv_reg_mr and ibv_dereg_mr. The caller promises that the bytes keep their pages
   * until the release. A miss registers exactly these bytes, and the last release of the region
   * deregisters it before it returns. While a lease on all of the region is held, requests with
   * this flag inside it share it, if they ask for the same remote rights or for none. So such a
   * lease may have remote rights that it did not ask for. No GPU's driver is asked. */
  PINWATCH_WHILE_LEASED = 16,
  PINWATCH_DMABUF = 32 /* registers dmabuf_fd in place of the address */
};

struct pinwatch_acquire_options {
  size_t size;
  uint64_t flags; /* a mask of enum pinwatch_acquire_flag */
  void* argument; /* for the backend, if this call registers; it is no part of the lookup */
  /* The rest describes memory that pinwatch cannot watch, so it needs PINWATCH_WHILE_LEASED or
   * PINWATCH_BYPASS_CACHE. It is no part of the lookup either. */
  uint32_t memory; /* enum pinwatch_memory */
  int32_t device;  /* the device's ordinal, or for Level Zero the value of fi_hmem_ze_device */
  /* With PINWATCH_DMABUF, a dma-buf that has the first byte at this offset. The caller may close it
   * once the call has returned, or in the background once it has read the completion. */
  int32_t dmabuf_fd;
  uint32_t reserved;
  uint64_t dmabuf_offset;
};

/* `options` may be NULL. */
PINWATCH_DIRECT int pinwatch_acquire_ex(pinwatch_cache* cache, const void* address, size_t length,
                                        uint32_t access,
                                        const struct pinwatch_acquire_options* options,
                                        struct pinwatch_lease* lease);
/* A lease may be copied, also to another thread; release exactly one copy. Releasing zeroes it,
 * and releasing a zeroed lease does nothing. */
void pinwatch_release(struct pinwatch_lease* lease);

/* The release of a hit is one store, and a call would cost more than that, so it is inline.
 * opaque[0] is zero, or points at two words: the first is set to 1, and if the second is then not
 * 1, the library is told. Call neither of these two functions yourself. */
void pinwatch_released_slot(uintptr_t slot);
#if defined(__GNUC__)
static __inline__ void pinwatch_release_inline(struct pinwatch_lease* lease) {
  const uintptr_t slot = lease ? lease->opaque[0] : 0;
  uint64_t* words;
  if (__builtin_expect(slot == 0, 0)) {
    pinwatch_release(lease);
    return;
  }
  __builtin_memcpy(&words, &slot, sizeof(slot));
  __builtin_memset(lease, 0, sizeof(*lease));
  __atomic_store_n(&words[0], 1, __ATOMIC_RELEASE);
  __atomic_signal_fence(__ATOMIC_SEQ_CST);
  if (__builtin_expect(__atomic_load_n(&words[1], __ATOMIC_ACQUIRE) != 1, 0)) {
    pinwatch_released_slot(slot);
  }
}
#define pinwatch_release(lease) pinwatch_release_inline(lease)
#endif

/* Whether these bytes of a held lease may have lost the pages that its keys reach: 1 if a change of
 * them was reported since the region was made, and 0 if not. -EOPNOTSUPP: none was, but the region
 * is PINWATCH_KIND_UNCACHED, so not every change is seen. -EINVAL: the lease lacks those bytes. */
int pinwatch_is_stale(const struct pinwatch_lease* lease, const void* address, size_t length);
/* NULL if the lease's region may stay in the cache after the release, or if the lease is zeroed.
 * Otherwise a constant word that says why not, such as "shared_memory". The man page lists them. */
const char* pinwatch_why_not_cached(const struct pinwatch_lease* lease);

/* Reports an unmap that no source can see, such as a device allocator's. It reaches every cache and
 * every watch of the process, and revokes no grant. */
int pinwatch_invalidate(pinwatch_cache* cache, const void* address, size_t length);
/* Returns once every invalidated region that no lease holds has been deregistered. This and the
 * next give -EDEADLK inside a deregister callback of the same cache. */
int pinwatch_fence(pinwatch_cache* cache);
/* Retires every region but those of PINWATCH_WHILE_LEASED, then fences. A leased one is
 * deregistered after its last release. */
int pinwatch_flush(pinwatch_cache* cache);

/* For a cache with PINWATCH_MANUAL_PROGRESS: deregisters the regions that have been invalidated,
 * evicted or idle too long. It returns 0 or a backend's error. With nothing to do, as on any other
 * cache, it takes no lock and makes no system call. No hit depends on it. */
int pinwatch_progress(pinwatch_cache* cache);
/* Readable, for poll or epoll, while pinwatch_progress has work. It is the cache's to close. */
int pinwatch_progress_fd(pinwatch_cache* cache);

struct pinwatch_stats {
  size_t size;
  /* Since the cache was opened. */
  uint64_t hits, misses;
  uint64_t registrations, deregistrations;            /* one for each domain of a region */
  uint64_t odp_registrations, uncached_registrations; /* among the registrations */
  uint64_t failed_registrations, failed_deregistrations;
  uint64_t invalidations; /* regions retired because their pages changed */
  uint64_t evictions;     /* regions retired for a limit, for -ENOMEM or for being idle */
  uint64_t merges;        /* regions retired because another one covers them */
  /* Now. Retired regions count until they are deregistered. */
  uint64_t regions, pinned_bytes;
  uint64_t idle_pinned_bytes; /* in cached regions that no lease holds */
  uint64_t max_regions, max_pinned_bytes;
  uint64_t repeated_keys; /* so far: registrations that were undone for a key in quarantine */
  uint64_t parked_keys; /* now: registrations of our own memory that hold such keys, and keys of no
                         * region that a backend has refused to deregister */
  uint64_t gpu_bytes;   /* now; they are no part of pinned_bytes */
  uint64_t max_gpu_bytes;
};

/* Set stats->size first. */
int pinwatch_cache_stats(pinwatch_cache* cache, struct pinwatch_stats* stats);

/* Transfer engines: one cache over several domains, with very large buffers in chunks, and
 * registration in the background. These calls work on every cache.
 *
 * A domain is one backend, as a rule one card's protection domain. It has a number from 0 to 63,
 * and a set of domains is a mask of 1 << number. The calls above open a cache with domain 0.
 * pinwatch_acquire, grants, and the keys, handle and argument of a pinwatch_region are for that
 * domain alone. */

#define PINWATCH_ALL_DOMAINS UINT64_MAX /* those that the cache has at the time */

struct pinwatch_chunk_options {
  size_t size;
  /* A power of two, of at least a page. A larger buffer is cut at each address that is a multiple
   * of it. It is lowered to fit max_region_bytes and the devices' limits. Default: 256 MiB. */
  size_t chunk_bytes;
  /* The most threads that this cache starts to register, up to 64. They start when there is work
   * for them, and end after it. Your own threads register too, so even with 1 a backend must be
   * thread-safe. Default: the cores that the caller may use, at most 8. */
  uint64_t threads;
};

/* A cache with no domain. Both kinds of options may be NULL. */
int pinwatch_cache_open_empty(const struct pinwatch_cache_options* options,
                              const struct pinwatch_chunk_options* chunks, pinwatch_cache** cache);
/* Each takes what the pinwatch_cache_open call for that backend takes, and returns the domain's
 * number, which is the lowest free one. -ENOSPC: the cache has 64. */
int pinwatch_add_domain(pinwatch_cache* cache, const struct pinwatch_backend* backend);
int pinwatch_add_domain_verbs(pinwatch_cache* cache, struct ibv_pd* pd);
int pinwatch_add_domain_io_uring(pinwatch_cache* cache, int ring_fd);
int pinwatch_add_domain_libfabric(pinwatch_cache* cache, struct fid_domain* domain,
                                  const struct fi_info* info, struct fid_ep* endpoint);
/* Deregisters every key of the domain, also in regions that are leased, so its transfers must have
 * ended. Leases stay good for their other domains. After a success the backend is never called
 * again. After its error the domain serves no request, and the call can be repeated. -ENODEV: there
 * is no such domain. -EBUSY: it is domain 0, and a pool of grants is open. */
int pinwatch_remove_domain(pinwatch_cache* cache, int domain);

/* One domain's registration of a region. */
struct pinwatch_key {
  uint32_t lkey; /* for io_uring, the buffer's index */
  uint32_t reserved;
  uint64_t rkey;
  /* A peer names a byte by its address less this. It is 0, except with a libfabric domain that
   * lacks FI_MR_VIRT_ADDR. */
  uint64_t base;
  void* descriptor; /* fi_mr_desc, and NULL for other backends */
  void* handle;     /* this and the next are as in struct pinwatch_region */
  void* argument;
};

/* The part of a buffer that one region covers. The pieces follow each other with no gap, and are
 * exactly the bytes that were asked for. */
struct pinwatch_piece {
  void* address;
  size_t length;
  const struct pinwatch_key* keys; /* by the domain's number; read only those of the lease */
  const struct pinwatch_region* region;
  const struct pinwatch_piece* next; /* NULL in the last */
};

struct pinwatch_multi_lease {
  struct pinwatch_piece first;
  /* Those that each piece has a key for. After a failure it has the domain whose backend refused,
   * if one did, and the rest of the struct is zero. */
  uint64_t domains;
  struct pinwatch_lease lease; /* pinwatch_release(&lease) releases all pieces */
};

/* As pinwatch_acquire_ex, for a set of domains and a buffer of any size. It makes the keys that are
 * missing, or waits for the background request that is making them. Several chunks are registered
 * in parallel. If a domain refuses a region, the other keys that were just made for that region are
 * deregistered, and so are the call's other new chunks. -EINVAL: `domains` is 0. -ENODEV: the cache
 * lacks one of the domains, or has none. -E2BIG: there would be over 2^20 pieces. */
PINWATCH_DIRECT int pinwatch_acquire_multi(pinwatch_cache* cache, const void* address,
                                           size_t length, uint32_t access, uint64_t domains,
                                           const struct pinwatch_acquire_options* options,
                                           struct pinwatch_multi_lease* lease);

struct pinwatch_completion {
  uint64_t cookie;
  /* What pinwatch_acquire_multi would return, or -ECANCELED after pinwatch_cancel, or if any of
   * the buffer was unmapped, discarded or freed before the completion was read. -EAGAIN: its pages
   * may have changed, which is rare, or an attempt to close the cache has stopped it. It can be
   * started again. */
  int32_t status;
  uint32_t reserved;
  struct pinwatch_multi_lease lease; /* with status 0, the reader must release it */
};

/* Starts pinwatch_acquire_multi in the background, and calls no backend to register. Each success
 * is followed by one completion, also if all was cached. Requests for one range share their
 * registrations. -EFAULT: part of the range is not mapped. -EAGAIN: no thread could be started.
 * PINWATCH_LOOKUP_ONLY and PINWATCH_NO_WAIT give -EINVAL. */
int pinwatch_start_acquire(pinwatch_cache* cache, const void* address, size_t length,
                           uint32_t access, uint64_t domains,
                           const struct pinwatch_acquire_options* options, uint64_t cookie);
/* Cancels every request with this cookie whose completion is unread. It does not wait. Each still
 * gets its completion, with -ECANCELED. -ENOENT: there is no such request. */
int pinwatch_cancel(pinwatch_cache* cache, uint64_t cookie);
/* Returns the number of completions written, 0 if there is none. Never waits for a new one. Memory
 * that nothing watches is registered by this call, since its pages could change unseen before. With
 * PINWATCH_MANUAL_PROGRESS all memory is. */
int pinwatch_read_completions(pinwatch_cache* cache, struct pinwatch_completion* completions,
                              size_t capacity);
/* Readable, for poll or epoll, while a completion is unread. It is the cache's to close. */
int pinwatch_completion_fd(pinwatch_cache* cache);

#ifdef __cplusplus
}
#endif
#endif
