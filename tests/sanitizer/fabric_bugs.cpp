// Frees buffers that libfabric still holds, and others that it no longer does. An endpoint talks to
// itself over TCP.
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_tagged.h>

#include <array>
#include <cstring>

#include "tests/sanitizer/common.h"

namespace {

class Endpoint {
 public:
  Endpoint(fid_domain* domain, fi_info* info, uint64_t binding = 0, uint64_t counted = 0) {
    fi_cq_attr queue{};
    queue.format = FI_CQ_FORMAT_TAGGED;
    fi_av_attr table{};
    need(fi_endpoint(domain, info, &endpoint, nullptr) == 0 &&
         fi_cq_open(domain, &queue, &completions_, nullptr) == 0 &&
         fi_av_open(domain, &table, &addresses_, nullptr) == 0);
    fi_cntr_attr plain{};
    plain.wait_obj = FI_WAIT_UNSPEC;
    need(counted == 0 || (fi_cntr_open(domain, &plain, &counter, nullptr) == 0 &&
                          fi_ep_bind(endpoint, &counter->fid, counted) == 0));
    need(fi_ep_bind(endpoint, &completions_->fid, FI_TRANSMIT | FI_RECV | binding) == 0 &&
         fi_ep_bind(endpoint, &addresses_->fid, 0) == 0 && fi_enable(endpoint) == 0);
    std::array<char, 256> name{};
    size_t length = name.size();
    need(fi_getname(&endpoint->fid, name.data(), &length) == 0 &&
         fi_av_insert(addresses_, name.data(), 1, &self_, 0, nullptr) == 1);
  }
  Endpoint(const Endpoint&) = delete;
  Endpoint& operator=(const Endpoint&) = delete;
  ~Endpoint() {
    for (fid* object : {&endpoint->fid, &completions_->fid, &addresses_->fid}) fi_close(object);
    if (counter != nullptr) fi_close(&counter->fid);
  }

  void receive(void* buffer, size_t bytes, void* context) const {
    need(fi_trecv(endpoint, buffer, bytes, nullptr, FI_ADDR_UNSPEC, 1, 0, context) == 0);
  }

  // The first attempts are refused, while the connection is made.
  void send(void* buffer, size_t bytes, void* context, uint64_t flags = FI_COMPLETION) const {
    const iovec piece{buffer, bytes};
    const fi_msg_tagged message{&piece, nullptr, 1, self_, 1, 0, context, 0};
    ssize_t error = 0;
    while ((error = fi_tsendmsg(endpoint, &message, flags)) == -FI_EAGAIN) {
      fi_cq_read(completions_, nullptr, 0);
    }
    need(error == 0);
  }

  void wait(ssize_t count) const {
    std::array<fi_cq_tagged_entry, 4> entries{};
    while (count > 0) {
      ssize_t read = fi_cq_read(completions_, entries.data(), entries.size());
      fi_cq_err_entry error{};
      if (read == -FI_EAVAIL) read = fi_cq_readerr(completions_, &error, 0);
      count -= std::max<ssize_t>(read, 0);
    }
  }

  void cancel(void* context) const {
    need(fi_cancel(&endpoint->fid, context) == 0);
    wait(1);
  }

  fid_ep* endpoint = nullptr;
  fid_cntr* counter = nullptr;

 private:
  fid_cq* completions_ = nullptr;
  fid_av* addresses_ = nullptr;
  fi_addr_t self_ = 0;
};

std::array<fi_context2, 2> contexts;
void* const kFirst = contexts.data();
void* const kSecond = &contexts[1];

void freed_too_early(const Endpoint& own) {
  char* buffer = allocate(kLarge);
  own.receive(buffer, kLarge, kFirst);
  free(buffer);  // error: freed while a libfabric receive of 256 KiB
  own.cancel(kFirst);

  const std::array<iovec, 2> pieces{{{allocate(16), 16}, {allocate(32), 32}}};
  need(fi_recvv(own.endpoint, pieces.data(), nullptr, pieces.size(), FI_ADDR_UNSPEC, kFirst) == 0);
  free(pieces[1].iov_base);  // error: freed while a libfabric receive of 32 B
  own.cancel(kFirst);
  free(pieces[0].iov_base);

  std::array<char, kSmall> sink{};
  buffer = allocate(kSmall);
  own.receive(sink.data(), sink.size(), kSecond);
  own.send(buffer, kSmall, kFirst);
  free(buffer);  // error: freed while a libfabric send of 8 KiB
  own.wait(2);
}

void correct(const Endpoint& own) {
  for (const size_t bytes : {size_t{8}, kSmall, kLarge}) {
    char* from = allocate(bytes);
    char* to = allocate(bytes);
    own.receive(to, bytes, kSecond);
    own.send(from, bytes, kFirst, FI_COMPLETION | (bytes == 8 ? FI_INJECT : 0));
    if (bytes == 8) free(from);
    own.wait(2);
    if (bytes != 8) free(from);
    free(to);
  }
}

// Only the second send has a completion, and the receives have none.
void correct_without_completions(const Endpoint& own) {
  char* buffer = allocate(kSmall);
  own.receive(buffer + 64, 8, kFirst);
  own.receive(buffer + 128, 8, kFirst);
  own.send(buffer, 8, kFirst, 0);
  own.send(buffer, 8, kSecond, FI_COMPLETION | FI_DELIVERY_COMPLETE);
  own.wait(1);
  free(buffer);
}

// MPICH counts only its reads and writes, and takes a completion for each message.
void freed_beside_a_counter(const Endpoint& own) {
  correct(own);
  char* buffer = allocate(kLarge);
  own.receive(buffer, kLarge, kFirst);
  need(fi_cntr_read(own.counter) == 0);
  free(buffer);  // error: freed while a libfabric receive of 256 KiB
  own.cancel(kFirst);
}

void cancelled_with_only_a_counter(const Endpoint& own) {
  char* buffer = allocate(kSmall);
  own.receive(buffer, kSmall, kFirst);
  own.cancel(kFirst);
  free(buffer);
}

// Nothing has a completion.
void with_only_a_counter(const Endpoint& own) {
  uint64_t expected = 0;
  const auto exchange = [&] {
    char* buffer = allocate(2 * kSmall);
    own.receive(buffer, kSmall, kSecond);
    own.send(buffer + kSmall, kSmall, kFirst, 0);
    expected += 2;
    return buffer;
  };
  const auto poll = [&] {
    while (fi_cntr_read(own.counter) != expected) {
    }
  };
  char* buffer = exchange();
  need(fi_cntr_wait(own.counter, expected, -1) == 0);
  free(buffer);
  for (int round = 0; round < 3; ++round) {  // the counter comes to the same value each time
    need((round == 1 ? fi_cntr_add(own.counter, -expected) : fi_cntr_set(own.counter, 0)) == 0);
    expected = 0;
    buffer = exchange();
    poll();
    free(buffer);
  }
  buffer = allocate(kSmall);
  own.receive(buffer, kSmall, kSecond);
  poll();
  free(buffer);  // error: freed while a libfabric receive of 8 KiB
}

}  // namespace

int main() {
  fi_info* hints = fi_allocinfo();
  hints->fabric_attr->prov_name = strdup("tcp;ofi_rxm");
  hints->ep_attr->type = FI_EP_RDM;
  hints->caps = FI_MSG | FI_TAGGED;
  hints->mode = FI_CONTEXT | FI_CONTEXT2;
  fi_info* info = nullptr;
  fid_fabric* fabric = nullptr;
  fid_domain* domain = nullptr;
  need(fi_getinfo(FI_VERSION(1, 13), "127.0.0.1", nullptr, FI_SOURCE, hints, &info) == 0);
  need(fi_fabric(info->fabric_attr, &fabric, nullptr) == 0 &&
       fi_domain(fabric, info, &domain, nullptr) == 0);
  char* unreceived = allocate(kSmall);
  {
    const Endpoint own(domain, info);
    correct(own);
    freed_too_early(own);
    own.receive(unreceived, kSmall, kFirst);
  }
  free(unreceived);
  correct_without_completions(Endpoint(domain, info, FI_SELECTIVE_COMPLETION));
  cancelled_with_only_a_counter(Endpoint(domain, info, FI_SELECTIVE_COMPLETION, FI_RECV));
  freed_beside_a_counter(Endpoint(domain, info, 0, FI_READ | FI_WRITE));
  with_only_a_counter(Endpoint(domain, info, FI_SELECTIVE_COMPLETION, FI_SEND | FI_RECV));
  std::puts("finished");
}
