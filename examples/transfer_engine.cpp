// A transfer engine that stripes RDMA writes over two cards, with one cache for both. It never
// waits for the registration of a source buffer, and nobody tells it when a buffer is freed.
//
// The peer is this process too: each card writes to itself, over a pair of queue pairs.
#include <poll.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <deque>
#include <map>
#include <pinwatch/pinwatch.hpp>
#include <random>

#include "examples/loopback/verbs.h"

namespace {

using Bytes = std::span<std::byte>;

// Real engines keep the default of 256 MiB. These sizes suit a software device.
constexpr size_t kChunkBytes = size_t{1} << 20;
constexpr size_t kSliceBytes = size_t{192} << 10;
constexpr size_t kBufferBytes = size_t{3} << 20;
constexpr uint32_t kDepth = 4;

void check(int error, const char* what) {
  if (error != 0) throw std::system_error(error, std::generic_category(), what);
}

// What a peer is told of one piece of a buffer that it may write to.
struct RemotePiece {
  uint64_t address;
  size_t length;
  std::map<int, uint32_t> rkeys;  // by card
};
using RemoteBuffer = std::vector<RemotePiece>;

class Engine {
 public:
  struct Outcome {
    std::error_code error;
    bool was_cached = false;
    std::map<int, size_t> bytes_by_card;
  };

  explicit Engine(std::vector<std::unique_ptr<loopback::Verbs>> devices) {
    for (auto& device : devices) {
      const int number = cache_.add_domain(device->domain());
      cards_.try_emplace(number, std::move(device));
    }
  }

  // The keys work for as long as the caller keeps `lease`.
  RemoteBuffer expose(Bytes buffer, pinwatch::MultiLease& lease) {
    lease = cache_.acquire_multi(buffer, PINWATCH_REMOTE_WRITE);
    RemoteBuffer remote;
    for (const pinwatch_piece& piece : lease) {
      remote.push_back({reinterpret_cast<uintptr_t>(piece.address), piece.length, {}});
      for (const auto& [number, card] : cards_) {
        remote.back().rkeys[number] = static_cast<uint32_t>(piece.keys[number].rkey);
      }
    }
    return remote;
  }

  // Starts to write all of `source` to the start of `target`, and returns the transfer's id.
  uint64_t write(Bytes source, const RemoteBuffer& target) {
    const uint64_t id = ++last_id_;
    Transfer& transfer = transfers_[id];
    transfer.source = source;
    transfer.target = target;
    std::error_code error;
    transfer.lease =
        cache_.try_acquire_multi(source, 0, PINWATCH_ALL_DOMAINS, PINWATCH_NO_WAIT, error);
    if (error == std::errc::resource_unavailable_try_again) {
      cache_.start_acquire(source, 0, PINWATCH_ALL_DOMAINS, id);
    } else {
      transfer.outcome.was_cached = !error;
      begin(id, error);
    }
    return id;
  }

  Outcome wait(uint64_t id) {
    const Transfer& transfer = transfers_.at(id);
    while (!transfer.has_begun || transfer.slices_left != 0) progress();
    return transfers_.extract(id).mapped().outcome;  // which releases the lease
  }

  // The card must have nothing to write. The other cards keep their keys.
  void remove_card(int number) {
    cache_.remove_domain(number);
    cards_.erase(number);
  }

  [[nodiscard]] uint64_t registrations() const { return cache_.stats().registrations; }

 private:
  struct Slice {
    uint64_t transfer;
    ibv_sge source;
    uint64_t target;
    uint32_t rkey;
  };

  struct Card {
    explicit Card(std::unique_ptr<loopback::Verbs> opened)
        : device(std::move(opened)), link(device->domain(), kDepth) {}

    std::unique_ptr<loopback::Verbs> device;
    loopback::Link link;
    std::deque<Slice> waiting;
    uint32_t posted = 0;
  };

  struct Transfer {
    pinwatch::MultiLease lease;
    Bytes source;
    RemoteBuffer target;
    bool has_begun = false;
    size_t slices_left = 0;
    Outcome outcome;
  };

  static pinwatch_cache_options options() {
    pinwatch_cache_options options = pinwatch::Cache::defaults();
    options.max_pinned_bytes = 4 * kBufferBytes;
    return options;
  }

  // Gives the slices to the cards in turn. A slice ends where a piece of either buffer does.
  void begin(uint64_t id, std::error_code error) {
    Transfer& transfer = transfers_.at(id);
    transfer.has_begun = true;
    transfer.outcome.error = error;
    auto card = cards_.begin();
    size_t index = 0;   // of the target's piece
    size_t filled = 0;  // of that piece
    for (const pinwatch_piece& piece : transfer.lease) {
      for (size_t sent = 0; sent < piece.length; ++transfer.slices_left) {
        const RemotePiece& remote = transfer.target.at(index);
        const size_t length = std::min({kSliceBytes, piece.length - sent, remote.length - filled});
        const int number = card->first;
        const ibv_sge source{reinterpret_cast<uintptr_t>(piece.address) + sent,
                             static_cast<uint32_t>(length), piece.keys[number].lkey};
        card->second.waiting.push_back(
            {id, source, remote.address + filled, remote.rkeys.at(number)});
        transfer.outcome.bytes_by_card[number] += length;
        sent += length;
        filled += length;
        if (filled == remote.length) ++index, filled = 0;
        if (++card == cards_.end()) card = cards_.begin();
      }
    }
  }

  void progress() {
    while (std::optional<pinwatch::Completion> completion = cache_.read_completion()) {
      Transfer& transfer = transfers_.at(completion->cookie);
      if (completion->error == std::errc::resource_unavailable_try_again) {
        cache_.start_acquire(transfer.source, 0, PINWATCH_ALL_DOMAINS, completion->cookie);
        continue;
      }
      transfer.lease = std::move(completion->lease);
      begin(completion->cookie, completion->error);
    }
    bool is_writing = false;
    for (auto& [number, card] : cards_) {
      reap(card);
      post(card);
      is_writing |= card.posted != 0;
    }
    const bool is_registering =
        std::ranges::any_of(transfers_, [](const auto& entry) { return !entry.second.has_begun; });
    pollfd completions{cache_.completion_descriptor(), POLLIN, 0};
    if (is_registering && !is_writing) poll(&completions, 1, -1);
  }

  static void post(Card& card) {
    for (; card.posted < kDepth && !card.waiting.empty(); ++card.posted, card.waiting.pop_front()) {
      Slice& slice = card.waiting.front();
      ibv_send_wr request{};
      request.wr_id = slice.transfer;
      request.sg_list = &slice.source;
      request.num_sge = 1;
      request.opcode = IBV_WR_RDMA_WRITE;
      request.send_flags = IBV_SEND_SIGNALED;
      request.wr.rdma.remote_addr = slice.target;
      request.wr.rdma.rkey = slice.rkey;
      ibv_send_wr* refused = nullptr;
      check(ibv_post_send(card.link.near.pair.get(), &request, &refused), "ibv_post_send");
    }
  }

  void reap(Card& card) {
    for (ibv_wc done{}; ibv_poll_cq(card.link.near.completions.get(), 1, &done) == 1;
         --card.posted) {
      Transfer& transfer = transfers_.at(done.wr_id);
      --transfer.slices_left;
      if (done.status != IBV_WC_SUCCESS) {
        transfer.outcome.error = make_error_code(std::errc::io_error);
      }
    }
  }

  // In this order, so that the leases go before the cache, and that before the cards.
  std::map<int, Card> cards_;
  pinwatch::Cache cache_ = pinwatch::Cache::without_domains(options(), kChunkBytes);
  std::map<uint64_t, Transfer> transfers_;
  uint64_t last_id_ = 0;
};

// With an address, it takes the place of a buffer that was unmapped.
Bytes map_buffer(void* address = nullptr, size_t length = kBufferBytes) {
  void* const pages =
      mmap(address, length, PROT_READ | PROT_WRITE,
           MAP_PRIVATE | MAP_ANONYMOUS | (address != nullptr ? MAP_FIXED_NOREPLACE : 0), -1, 0);
  check(pages == MAP_FAILED ? errno : 0, "mmap");
  return {static_cast<std::byte*>(pages), length};
}

void unmap_and_map_again(Bytes part) {
  check(munmap(part.data(), part.size()) != 0 ? errno : 0, "munmap");
  map_buffer(part.data(), part.size());
}

int run() {
  auto devices = loopback::Verbs::open_several(2);
  if (devices.size() < 2) {
    std::puts("skipped: it needs two RDMA devices with an active first port");
    return 77;
  }
  Engine engine(std::move(devices));
  const Bytes source = map_buffer();
  const Bytes target = map_buffer();
  pinwatch::MultiLease exposed;
  const RemoteBuffer remote = engine.expose(target, exposed);

  std::minstd_rand random;
  int wrong = 0;
  const auto round = [&](const char* what) {
    std::ranges::generate(source, [&] { return static_cast<std::byte>(random()); });
    const uint64_t before = engine.registrations();
    const Engine::Outcome outcome = engine.wait(engine.write(source, remote));
    const bool is_right = !outcome.error && std::ranges::equal(source, target);
    wrong += is_right ? 0 : 1;
    std::printf("%s: %s, %s, %lu new keys", what, is_right ? "right" : "WRONG",
                outcome.was_cached ? "cached" : "registered in the background",
                engine.registrations() - before);
    for (const auto& [card, bytes] : outcome.bytes_by_card) {
      std::printf(", %zu KiB on card %d", bytes >> 10, card);
    }
    std::puts("");
  };

  round("A new buffer");
  round("The same buffer");
  unmap_and_map_again(source.first(static_cast<size_t>(getpagesize())));
  round("Its first page mapped again");
  unmap_and_map_again(source);
  round("All of it freed and mapped again");

  unmap_and_map_again(source);
  const uint64_t abandoned = engine.write(source, remote);
  unmap_and_map_again(source);
  const std::error_code error = engine.wait(abandoned).error;
  wrong += error == std::errc::operation_canceled ? 0 : 1;
  std::printf("Freed during its registration: %s\n", error.message().c_str());
  round("The buffer after that");

  engine.remove_card(0);
  round("Without card 0");
  std::printf("%d wrong\n", wrong);
  return wrong == 0 ? 0 : 1;
}

}  // namespace

int main() try { return run(); } catch (const std::exception& error) {
  std::fprintf(stderr, "transfer-engine: %s\n", error.what());
  return 2;
}
