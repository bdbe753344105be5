// Serves one client at a time, and trusts each with the whole disk.
#include <cstdio>
#include <system_error>
#include <vector>

#include "examples/storage/connection.h"

namespace storage {
namespace {

constexpr size_t kDiskBytes = 16 << 20;

void move_data(Connection& client, const Message& message, const void* place, uint32_t lkey,
               ibv_wr_opcode opcode) {
  ibv_sge piece{reinterpret_cast<uintptr_t>(place), message.length, lkey};
  ibv_send_wr request{};
  request.sg_list = &piece;
  request.num_sge = 1;
  request.opcode = opcode;
  request.wr.rdma = {message.address, message.rkey};
  client.run(request);
}

// The pool knows which rights the sink of a READ needs on this device.
void pull(Connection& client, const Message& message, char* place) {
  pinwatch_grant_request request{};
  request.size = sizeof(request);
  request.address = place;
  request.length = message.length;
  request.flags = PINWATCH_GRANT_READ_SINK | PINWATCH_GRANT_WAIT;
  request.qp = client.id()->qp;
  pinwatch_granted sink;
  check(pinwatch_grant(client.pool(), &request, &sink), "preparing the sink");
  move_data(client, message, place, sink.lkey, static_cast<ibv_wr_opcode>(sink.read_opcode));
  check(pinwatch_revoke(client.pool(), sink.id), "ending the sink");
}

void push(Connection& client, const Message& message, char* place) {
  pinwatch_lease source;
  check(pinwatch_acquire(client.cache(), place, message.length, 0, &source), "registering");
  const std::unique_ptr<pinwatch_lease, void (*)(pinwatch_lease*)> held(&source, pinwatch_release);
  move_data(client, message, place, source.region->lkey, IBV_WR_RDMA_WRITE);
}

void serve(Connection& client, std::vector<char>& disk) {
  while (std::optional<Message> message = client.receive()) {
    const bool fits = message->length != 0 && message->length <= kLargestTransfer &&
                      message->offset <= disk.size() - message->length;
    message->error = fits ? 0 : -ERANGE;
    if (fits) {
      (message->operation == Operation::kWrite ? pull : push)(client, *message,
                                                              &disk[message->offset]);
    }
    client.send(*message, {}, message->may_invalidate != 0 ? message->rkey : 0);
  }
}

}  // namespace
}  // namespace storage

int main(int argc, char** argv) try {
  using namespace storage;  // NOLINT(google-build-using-namespace)
  if (argc != 3) {
    std::fputs("usage: storage-server ADDRESS PORT\n", stderr);
    return 2;
  }
  std::vector<char> disk(kDiskBytes);
  const Endpoint listener = make_endpoint(argv[1], argv[2], true);
  std::fputs("Listening\n", stderr);
  while (true) {
    rdma_cm_id* id = nullptr;
    check(rdma_get_request(listener.get(), &id) == 0 ? 0 : -errno, "waiting for a client");
    try {
      Connection client({id, rdma_destroy_ep});
      check(rdma_accept(id, nullptr) == 0 ? 0 : -errno, "accepting");
      serve(client, disk);
    } catch (const std::system_error& error) {
      std::fprintf(stderr, "storage-server: dropped a client: %s\n", error.what());
    }
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "storage-server: %s\n", error.what());
  return 1;
}
