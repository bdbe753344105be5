/* A complete verbs transport whose buffers are registered by pinwatch.
 * docs/walk-through-transport.md explains it. Its one queue pair is connected to itself, so it
 * needs no second machine.
 *
 * Build it with: cc transport.c $(pkg-config --cflags --libs pinwatch libibverbs) */
#include <errno.h>
#include <infiniband/verbs.h>
#include <netinet/in.h>
#include <pinwatch/pinwatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { kPort = 1, kDepth = 4, kMessage = 64 << 10, kBlock = 64 << 20 };

struct transport {
  struct ibv_context* device;
  struct ibv_pd* pd;
  struct ibv_cq* cq;
  struct ibv_qp* qp;
  pinwatch_cache* cache;
  struct pinwatch_lease leases[2 * kDepth]; /* one for each work request, found by its wr_id */
  unsigned posted;
};

/* libibverbs returns positive errno values, and pinwatch negative ones. */
static void check(int error, const char* what) {
  if (error == 0) return;
  printf("%s: %s\n", what, strerror(abs(error)));
  exit(2);
}

static void* made(void* object, const char* what) {
  if (object != NULL) return object;
  perror(what);
  exit(2);
}

/* On RoCE the first GID is link-local and need not be routable, so an IPv4 one is preferred. */
static struct ibv_global_route route_to_self(struct ibv_context* device, int gids) {
  struct ibv_global_route route = {.hop_limit = 1};
  union ibv_gid gid;
  for (int index = 0; index < gids && ibv_query_gid(device, kPort, index, &gid) == 0; ++index) {
    const int is_ipv4 = IN6_IS_ADDR_V4MAPPED((struct in6_addr*)&gid);
    if (index != 0 && !is_ipv4) continue;
    route.dgid = gid;
    route.sgid_index = (uint8_t)index;
    if (is_ipv4) break;
  }
  return route;
}

static void connect_to_self(struct ibv_qp* qp) {
  struct ibv_port_attr port;
  check(ibv_query_port(qp->context, kPort, &port), "ibv_query_port");
  struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT,
                             .qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
                             .port_num = kPort,
                             .path_mtu = port.active_mtu,
                             .dest_qp_num = qp->qp_num,
                             .ah_attr = {.grh = route_to_self(qp->context, port.gid_tbl_len),
                                         .dlid = port.lid,
                                         .is_global = port.link_layer == IBV_LINK_LAYER_ETHERNET,
                                         .port_num = kPort},
                             .min_rnr_timer = 12,
                             .timeout = 18,
                             .retry_cnt = 7,
                             .rnr_retry = 7};
  const int init = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
  const int receive = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                      IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
  const int send = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
                   IBV_QP_MAX_QP_RD_ATOMIC;
  check(ibv_modify_qp(qp, &attr, IBV_QP_STATE | init), "moving to INIT");
  attr.qp_state = IBV_QPS_RTR;
  check(ibv_modify_qp(qp, &attr, IBV_QP_STATE | receive), "moving to RTR");
  attr.qp_state = IBV_QPS_RTS;
  check(ibv_modify_qp(qp, &attr, IBV_QP_STATE | send), "moving to RTS");
}

static void open_transport(struct transport* t) {
  struct ibv_device** devices = made(ibv_get_device_list(NULL), "ibv_get_device_list");
  check(devices[0] == NULL ? ENODEV : 0, "looking for an RDMA device");
  t->device = made(ibv_open_device(devices[0]), "ibv_open_device");
  ibv_free_device_list(devices);
  t->pd = made(ibv_alloc_pd(t->device), "ibv_alloc_pd");
  t->cq = made(ibv_create_cq(t->device, 2 * kDepth, NULL, NULL, 0), "ibv_create_cq");
  struct ibv_qp_init_attr shape = {
      .send_cq = t->cq,
      .recv_cq = t->cq,
      .qp_type = IBV_QPT_RC,
      .sq_sig_all = 1,
      .cap = {.max_send_wr = kDepth, .max_recv_wr = kDepth, .max_send_sge = 1, .max_recv_sge = 1}};
  t->qp = made(ibv_create_qp(t->pd, &shape), "ibv_create_qp");
  connect_to_self(t->qp);

  check(pinwatch_cache_open_verbs(t->pd, NULL, &t->cache), "pinwatch_cache_open_verbs");
}

static void post_send(struct transport* t, const char* buffer, uint32_t length) {
  struct pinwatch_lease* lease = &t->leases[t->posted];
  check(pinwatch_acquire(t->cache, buffer, length, 0, lease), "pinwatch_acquire");
  struct ibv_sge sge = {(uintptr_t)buffer, length, lease->region->lkey};
  struct ibv_send_wr request = {
      .wr_id = t->posted++, .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND};
  struct ibv_send_wr* refused = NULL;
  check(ibv_post_send(t->qp, &request, &refused), "ibv_post_send");
}

static void post_receive(struct transport* t, void* buffer, uint32_t length) {
  struct pinwatch_lease* lease = &t->leases[t->posted];
  check(pinwatch_acquire(t->cache, buffer, length, PINWATCH_LOCAL_WRITE, lease),
        "pinwatch_acquire");
  struct ibv_sge sge = {(uintptr_t)buffer, length, lease->region->lkey};
  struct ibv_recv_wr request = {.wr_id = t->posted++, .sg_list = &sge, .num_sge = 1};
  struct ibv_recv_wr* refused = NULL;
  check(ibv_post_recv(t->qp, &request, &refused), "ibv_post_recv");
}

static void wait_for_all(struct transport* t) {
  while (t->posted != 0) {
    struct ibv_wc completion;
    const int count = ibv_poll_cq(t->cq, 1, &completion);
    if (count == 0) continue;
    check(count == 1 && completion.status == IBV_WC_SUCCESS ? 0 : EIO, "a work request");
    pinwatch_release(&t->leases[completion.wr_id]);
    --t->posted;
  }
}

/* Lets the peer write to a buffer. The peer is this same queue pair. */
static void receive_by_write(struct transport* t, char* buffer, const char* text, uint32_t length) {
  const struct pinwatch_acquire_options owned = {.size = sizeof(owned),
                                                 .flags = PINWATCH_WHILE_LEASED};
  struct pinwatch_lease target;
  check(pinwatch_acquire_ex(t->cache, buffer, length, PINWATCH_REMOTE_WRITE, &owned, &target),
        "pinwatch_acquire_ex");
  struct ibv_send_wr write = {
      .wr.rdma = {.remote_addr = (uintptr_t)buffer, .rkey = target.region->rkey}};

  struct pinwatch_lease* source = &t->leases[t->posted];
  check(pinwatch_acquire(t->cache, text, length, 0, source), "pinwatch_acquire");
  struct ibv_sge sge = {(uintptr_t)text, length, source->region->lkey};
  write.wr_id = t->posted++;
  write.opcode = IBV_WR_RDMA_WRITE;
  write.sg_list = &sge;
  write.num_sge = 1;
  struct ibv_send_wr* refused = NULL;
  check(ibv_post_send(t->qp, &write, &refused), "ibv_post_send");
  wait_for_all(t);

  pinwatch_release(&target); /* from here on the peer's write fails */
}

static void close_transport(struct transport* t) {
  check(ibv_destroy_qp(t->qp), "ibv_destroy_qp");
  check(pinwatch_cache_close(t->cache), "pinwatch_cache_close");
  check(ibv_destroy_cq(t->cq), "ibv_destroy_cq");
  check(ibv_dealloc_pd(t->pd), "ibv_dealloc_pd");
  check(ibv_close_device(t->device), "ibv_close_device");
}

int main(void) {
  static struct transport t;
  static char inbox[kDepth][kMessage];
  int wrong = 0;
  open_transport(&t);
  for (int round = 0; round < 3; ++round) {
    /* A block this large is unmapped by free, and the next one gets its address with new pages. */
    char* block = made(malloc(kBlock), "malloc");
    for (int byte = 0; byte < kMessage; ++byte) block[byte] = (char)('a' + round);
    for (int i = 0; i < kDepth; ++i) post_receive(&t, inbox[i], kMessage);
    for (int i = 0; i < kDepth; ++i) post_send(&t, block, kMessage);
    wait_for_all(&t);
    for (int i = 0; i < kDepth; ++i) wrong += memcmp(inbox[i], block, kMessage) != 0;
    free(block);
  }
  char copy[64] = "";
  receive_by_write(&t, copy, inbox[0], sizeof(copy));
  wrong += memcmp(copy, inbox[0], sizeof(copy)) != 0;
  struct pinwatch_stats stats = {.size = sizeof(stats)};
  check(pinwatch_cache_stats(t.cache, &stats), "pinwatch_cache_stats");
  printf("%lu hits, %lu misses, %lu invalidations, %d wrong\n", stats.hits, stats.misses,
         stats.invalidations, wrong);
  close_transport(&t);
  return wrong != 0;
}
