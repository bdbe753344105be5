/* Grants: remote keys for exactly one byte range, which can be taken back.
 *
 * The rules at the top of pinwatch.h hold here too. The caller keeps its own queue pairs and
 * completion queues: it posts the work requests that it is given, and shows the pool each
 * completion. A pool that was inherited through fork gives -ESTALE, and may only be closed. */
#ifndef PINWATCH_GRANTS_H
#define PINWATCH_GRANTS_H

#include <pinwatch/pinwatch.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct pinwatch_pool pinwatch_pool;
struct ibv_mw;
struct ibv_mw_bind;
struct ibv_qp;
struct ibv_send_wr;
struct ibv_wc;

enum pinwatch_method {
  PINWATCH_METHOD_BEST = 0,
  PINWATCH_METHOD_WINDOW_2,     /* a type 2 window, which works through one queue pair only */
  PINWATCH_METHOD_WINDOW_1,     /* a type 1 window. The pool posts its requests itself. */
  PINWATCH_METHOD_REGISTRATION, /* a registration of its own */
  PINWATCH_METHOD_LOCAL         /* the sink of a READ, with no remote key at all */
};

enum pinwatch_device_capability {
  PINWATCH_DEVICE_WINDOW_1 = 1,
  PINWATCH_DEVICE_WINDOW_2 = 2,
  PINWATCH_DEVICE_REMOTE_SINK = 4 /* the sink of a READ needs remote write, as on iWARP */
};

/* For a cache that is not over libibverbs. The callbacks run under the pool's lock, on any thread.
 * They may allocate and unmap, and must not call the pool. */
struct pinwatch_window_backend {
  size_t size;
  void* context;
  uint32_t capabilities; /* a mask of enum pinwatch_device_capability */
  uint32_t max_binds;    /* in the life of one window. Default: no limit. */
  /* The opcode of a READ that invalidates its sink's key as it completes, if there is one. */
  uint64_t read_with_invalidate;
  /* As ibv_alloc_mw, ibv_dealloc_mw and ibv_bind_mw. A bind's `mr` is the region's handle. A type 1
   * bind must give the window the key that ibv_inc_rkey does. */
  int (*open_window)(void* context, uint32_t type, struct ibv_mw** window);
  int (*close_window)(void* context, struct ibv_mw* window);
  int (*bind_window_1)(void* context, struct ibv_qp* qp, struct ibv_mw* window,
                       struct ibv_mw_bind* bind);
  /* Optional. The keys of windows that were invalidated or closed may work until it returns. */
  int (*sync)(void* context);
};

struct pinwatch_pool_options {
  size_t size;
  size_t max_grants;     /* that are not fenced yet. Default: 1,024. */
  size_t max_windows;    /* parked ones included. Default: 65,536. */
  uint32_t max_requests; /* in one chain, which the send queue must have room for. Default: 64. */
  uint32_t method;       /* enum pinwatch_method */
  uint32_t idle_ms;      /* a revoked grant is fenced after this time at most. Default: 10 s. */
  uint32_t patience_ms;  /* of a blocking call, for a completion. Default: 1 s. */
  uint64_t wr_id_tag;    /* the top 16 bits of the pool's wr_id values. Default: 0xfe77. */
  /* Optional. A blocking call runs it while waiting. It should poll and call pinwatch_completed. */
  void (*progress)(void* argument);
  void* progress_argument;
  const struct pinwatch_window_backend* backend; /* Default: libibverbs if the cache is over it */
};

/* The pool pins through the cache, and has its quarantine. `options` may be NULL.
 * -EOPNOTSUPP: the device lacks the method that was asked for, or the cache has
 * PINWATCH_MANUAL_PROGRESS. */
int pinwatch_pool_open(pinwatch_cache* cache, const struct pinwatch_pool_options* options,
                       pinwatch_pool** pool);
/* Fences everything. The pool stays open if that fails, and with -EBUSY while a grant is active. */
int pinwatch_pool_close(pinwatch_pool* pool);

/* Work requests for the caller to post, once, on the queue pair that they were made for. Only the
 * last is signalled. The caller may set last->next, and nothing else. They must be posted or given
 * to pinwatch_refused. */
struct pinwatch_chain {
  struct ibv_send_wr *first, *last; /* NULL if there is nothing to post */
  uint64_t count;                   /* places in the send queue, also if the pool has posted */
};

enum pinwatch_grant_flag {
  PINWATCH_GRANT_WAIT = 1,     /* for a key to leave quarantine, before it gives -ENOKEY */
  PINWATCH_GRANT_READ_SINK = 2 /* for the caller's own RDMA READ. `access` must be 0. */
};

struct pinwatch_grant_request {
  size_t size;
  void* address;
  size_t length;
  uint32_t access;   /* remote rights of enum pinwatch_access, and no others */
  uint32_t flags;    /* a mask of enum pinwatch_grant_flag */
  struct ibv_qp* qp; /* that the peer is on. With NULL the grant has a registration of its own. */
  uint64_t owner;    /* from pinwatch_add_owner, or 0 */
  uint64_t cookie;   /* unless it is 0, an event tells when the grant has been fenced */
};

struct pinwatch_granted {
  uint64_t id; /* never 0, and never used again by this pool */
  uint32_t rkey, lkey;
  uint32_t method;      /* enum pinwatch_method */
  uint32_t read_opcode; /* for a sink: the opcode of its READ, which needs no IBV_SEND_FENCE */
  /* Post it before the send that carries the rkey. It may also fence earlier grants. */
  struct pinwatch_chain chain;
  uint64_t reserved[2];
};

/* Unmapping any of the bytes revokes a grant that has a remote key. Failure zeroes it, and leaves
 * nothing to undo. -ENOSPC: max_grants are not fenced. -ENOKEY: every key that can be had is in
 * quarantine. -ENOTCONN: the queue pair has failed. -ESRCH: no such owner, or it is gone. -EAGAIN:
 * the bytes cannot be watched just now, as while another thread's unmap of their address has not
 * returned. */
int pinwatch_grant(pinwatch_pool* pool, const struct pinwatch_grant_request* request,
                   struct pinwatch_granted* grant);

/* The key may work until the grant is fenced. Revoke a sink when its READ has completed: it is
 * fenced at once. -EALREADY: it was revoked before, maybe by the pool. -ENOENT: no such id. */
int pinwatch_revoke(pinwatch_pool* pool, uint64_t id);

enum pinwatch_state { PINWATCH_ACTIVE = 1, PINWATCH_REVOKED, PINWATCH_FENCED };
int pinwatch_grant_state(pinwatch_pool* pool, uint64_t id);

#define PINWATCH_ALL_GRANTS UINT64_MAX /* as an id: every one that has been revoked */

/* Returns once the key no longer works. It needs no queue pair, and costs a window.
 * -EBUSY: the grant is not revoked. -ETIMEDOUT: a chain with it has not been seen to complete. */
int pinwatch_fence_grant(pinwatch_pool* pool, uint64_t id);

/* Gives a chain whose completion fences the grant, and as many others of the queue pair as fit.
 * Returns how many that is, and 0 if it has none that needs it: use pinwatch_fence_grant for the
 * rest. -EAGAIN: the grant's bind has not been seen to complete. */
int pinwatch_begin_fence(pinwatch_pool* pool, struct ibv_qp* qp, uint64_t id,
                         struct pinwatch_chain* chain);

/* Call it with every completion. 0: it is the caller's. 1: it was the pool's. -EIO: it was the
 * pool's and has failed; every grant of that queue pair but a sink is then revoked. It also takes
 * note of a receive with IBV_WC_WITH_INV. */
int pinwatch_completed(pinwatch_pool* pool, const struct ibv_wc* completion);

/* ibv_post_send refused `request` and the rest of its chain. A grant whose bind is among them is
 * revoked. Call it also with the first request of each chain that was linked behind. Returns 1 if
 * it is the pool's, else 0. */
int pinwatch_refused(pinwatch_pool* pool, const struct ibv_send_wr* request);

/* A peer's send-with-invalidate has ended the grant with this key. -ENOENT: there is none. */
int pinwatch_peer_invalidated(pinwatch_pool* pool, uint32_t rkey);

/* Revokes and fences every grant of a queue pair. Call it before destroying or resetting one, when
 * nothing more will be posted on it. Its chains are void afterwards. */
int pinwatch_forget_qp(pinwatch_pool* pool, struct ibv_qp* qp);

/* When the process ends, the owner's grants are revoked and fenced, and then an event tells of it.
 * `owner` is the caller's name for it, neither 0 nor UINT64_MAX. With a `pid` of 0 only
 * pinwatch_end_owner ends it. -EEXIST: the name is in use. -ESRCH: no such process. */
int pinwatch_add_owner(pinwatch_pool* pool, uint64_t owner, int pid);
/* As if its process had ended. */
int pinwatch_end_owner(pinwatch_pool* pool, uint64_t owner);

enum pinwatch_pool_event_type { PINWATCH_GRANT_FENCED = 1, PINWATCH_OWNER_GONE };

enum pinwatch_end {
  PINWATCH_END_REVOKED = 1,
  PINWATCH_END_PEER,     /* by send-with-invalidate */
  PINWATCH_END_UNMAPPED, /* or its private pages were discarded */
  PINWATCH_END_OWNER,
  PINWATCH_END_FAILED /* its bind, or its queue pair */
};

struct pinwatch_pool_event {
  uint32_t type; /* enum pinwatch_pool_event_type */
  uint32_t end;  /* enum pinwatch_end */
  uint64_t owner;
  uint64_t id, cookie; /* these four are zero for an owner, whose event follows its grants' */
  void* address;
  size_t length;
  uint64_t reserved[2];
};

/* Returns the number of events written, 0 if there is none. Never waits for a new one. */
int pinwatch_pool_read(pinwatch_pool* pool, struct pinwatch_pool_event* events, size_t capacity);
/* Readable, for poll or epoll, while an event is unread. */
int pinwatch_pool_fd(const pinwatch_pool* pool);

struct pinwatch_pool_counters {
  size_t size;
  uint64_t method; /* enum pinwatch_method */
  /* Since the pool was opened. */
  uint64_t grants, revokes;
  uint64_t fences; /* batches, blocking or by completion */
  uint64_t windows_opened, windows_closed;
  uint64_t failures; /* of binds, queue pairs and fences */
  /* Now. */
  uint64_t active;
  uint64_t dirty;        /* revoked, and not fenced yet */
  uint64_t spent;        /* the same, with a window that has no key left */
  uint64_t clean;        /* windows that are ready for a grant */
  uint64_t parked;       /* windows that wait for their keys to leave quarantine */
  uint64_t unused_bytes; /* pinned in regions that only dirty and spent grants hold */
};

/* Set stats->size first. */
int pinwatch_pool_stats(pinwatch_pool* pool, struct pinwatch_pool_counters* stats);

#ifdef __cplusplus
}
#endif
#endif
