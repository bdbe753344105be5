#include <charconv>
#include <cstdio>
#include <stdexcept>
#include <string>
#include <vector>

#include "examples/storage/connection.h"

namespace storage {
namespace {

void transfer(Connection& server, Operation operation, uint64_t offset, std::vector<char>& buffer) {
  pinwatch_grant_request request{};
  request.size = sizeof(request);
  request.address = buffer.data();
  request.length = buffer.size();
  request.access = operation == Operation::kRead ? PINWATCH_REMOTE_WRITE : PINWATCH_REMOTE_READ;
  request.flags = PINWATCH_GRANT_WAIT;
  request.qp = server.id()->qp;
  pinwatch_granted grant;
  check(pinwatch_grant(server.pool(), &request, &grant), "granting the buffer");
  server.send({.operation = operation,
               .length = static_cast<uint32_t>(buffer.size()),
               .offset = offset,
               .address = reinterpret_cast<uintptr_t>(buffer.data()),
               .rkey = grant.rkey,
               .may_invalidate = grant.method == PINWATCH_METHOD_WINDOW_2 ? 1U : 0U},
              grant.chain);
  const std::optional<Message> reply = server.receive();
  // If the reply has taken the key back, neither of these has anything left to do.
  pinwatch_revoke(server.pool(), grant.id);
  check(pinwatch_fence_grant(server.pool(), grant.id), "fencing the buffer");
  check(reply ? reply->error : -ECONNRESET, "the server");
}

void write_input(Connection& server, uint64_t offset) {
  for (std::vector<char> buffer;; offset += buffer.size()) {
    buffer.resize(kLargestTransfer);
    buffer.resize(std::fread(buffer.data(), 1, buffer.size(), stdin));
    if (std::ferror(stdin) != 0) check(-EIO, "standard input");
    if (buffer.empty()) return;
    transfer(server, Operation::kWrite, offset, buffer);
  }
}

void read_to_output(Connection& server, uint64_t offset, uint64_t length) {
  for (std::vector<char> buffer; length != 0; offset += buffer.size(), length -= buffer.size()) {
    buffer.resize(std::min<uint64_t>(length, kLargestTransfer));
    transfer(server, Operation::kRead, offset, buffer);
    if (std::fwrite(buffer.data(), buffer.size(), 1, stdout) != 1) check(-errno, "standard output");
  }
}

uint64_t to_number(const std::string& text) {
  uint64_t number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || *end != '\0') throw std::invalid_argument("not a number: " + text);
  return number;
}

}  // namespace
}  // namespace storage

int main(int argc, char** argv) try {
  using namespace storage;  // NOLINT(google-build-using-namespace)
  const bool writes = argc == 5 && argv[3] == std::string("write");
  if (!writes && (argc != 6 || argv[3] != std::string("read"))) {
    std::fputs(
        "usage: storage-client HOST PORT write OFFSET <FILE\n"
        "       storage-client HOST PORT read OFFSET LENGTH >FILE\n",
        stderr);
    return 2;
  }
  const uint64_t offset = to_number(argv[4]);
  const uint64_t length = writes ? 0 : to_number(argv[5]);
  Connection server(make_endpoint(argv[1], argv[2], false));
  check(rdma_connect(server.id(), nullptr) == 0 ? 0 : -errno, "connecting");
  if (writes) {
    write_input(server, offset);
  } else {
    read_to_output(server, offset, length);
  }
  return std::fflush(stdout) == 0 ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "storage-client: %s\n", error.what());
  return 1;
}
