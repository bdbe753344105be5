// The checks on one GPU. Starting the driver is slow, so all cases of a check share one process.
#include "tools/output/text.h"
#include "tools/selftest/checks/times.h"
#include "tools/selftest/gpu/assumptions.h"
#include "tools/selftest/gpu/matrix.h"
#include "tools/selftest/gpu/memory.h"
#include "tools/selftest/targets.h"

namespace pinwatch::selftest {
namespace cuda {
namespace {

using enum Verdict;

void start_driver() {
  if (driver() == nullptr) throw CannotRun("libcuda.so.1 is not installed");
  if (const int result = call("cuInit", 0)) {
    throw CannotRun("the driver finds none, since cuInit returned " + std::to_string(result));
  }
}

// Another process may have the GPU to itself.
void start_context() try {
  start_driver();
  use_primary_context();
} catch (const std::runtime_error& error) {
  throw CannotRun(error.what());
}

std::unique_ptr<CachingReader> open_reader(const std::string& card) {
  return card.empty() ? open_stand_in() : open_card_for_gpu(card);
}

Result try_reader(const std::string& card, Address address) try {
  constexpr uint32_t kWord = 0x70696e77;
  const auto reader = open_reader(card);
  write_word(address, kWord);
  if (reader->read(reader->pin(Range::clamped(address, kBlock)), address) != kWord) {
    throw CannotRun("the bytes did not arrive");
  }
  return {};
} catch (const std::runtime_error& error) {
  throw CannotRun(error.what());
}

// The fact "card" is the first RDMA device that reads this GPU's memory, or empty.
Result check_transfer(const std::vector<std::string>& cards) {
  start_context();
  std::array<char, 256> model{};
  run("cuDeviceGetName", model.data(), model.size() - 1, ordinal);
  Result check{.facts = {{"model", model.data()},
                         {"cuda_version", std::to_string(get<int>("cuDriverGetVersion"))},
                         {"card", ""}}};
  const Address plain = allocate();
  for (const std::string& card : cards) {
    check.parts.push_back(attempt(card, [&] { return try_reader(card, plain); }));
    if (check.parts.back().verdict != kPassed) continue;
    check.facts["card"] = card;
    check.detail = card + " reads the memory of this " + model.data();
    return check;
  }
  try_reader("", map_blocks(1));
  check.detail = std::string("no RDMA device reads the memory of this ") + model.data() +
                 ", so a second mapping stands in for a registration";
  return check;
}

Result check_driver() {
  start_context();
  std::vector<Result> cases;
  for (const Assumption& assumption : assumptions()) {
    cases.push_back(attempt(assumption.name, [&] {
      use_primary_context();
      assumption.check();
      return Result();
    }));
  }
  return sum_up(cases, "the driver behaves as pinwatch assumes, in " +
                           tool::counted(count(cases, kPassed), "case"));
}

// A new context is slow, so only two cells end one.
bool is_sample(const Way& way, const Loss& loss) {
  return !loss.ends_the_context ||
         (way.name == "cuMemAlloc" &&
          (loss.name == "cuDevicePrimaryCtxReset_v2" || loss.name == "cuCtxDestroy_v2"));
}

struct Tally {
  size_t read_back = 0;
  size_t by_key = 0;
};

Result judge(const Outcome& outcome, Tally& tally) {
  if (!outcome.address_came_back) throw CannotRun("the address did not come back");
  require(!outcome.stale_with_pinwatch,
          outcome.was_read_back ? "pinwatch gave a stale key, and the new bytes did not arrive"
                                : "pinwatch gave the key from before the loss");
  if (!outcome.stale_by_address) {
    return {kInconclusive, "the plain registration did not go stale, so no memory was lost"};
  }
  ++(outcome.was_read_back ? tally.read_back : tally.by_key);
  return {kPassed, std::string(outcome.was_read_back ? "the plain registration went stale"
                                                     : "judged by the key alone") +
                       (outcome.was_cached ? "" : ", and pinwatch did not cache this memory")};
}

Result check_stale_hits(const std::string& card) {
  const auto reader = open_reader(card);
  const Cache cache = reader->open_cache();  // before the driver starts, so that it gets the hooks
  start_context();
  std::vector<Result> cases;
  Tally tally;
  for (const Way& way : ways()) {
    for (const Loss& loss : way.losses) {
      if (!is_sample(way, loss)) continue;
      cases.push_back(attempt(way.name + '/' + loss.name, [&] {
        use_primary_context();
        return judge(play(way, loss, *reader, cache.get()), tally);
      }));
    }
  }
  std::string detail = "a plain registration went stale in " +
                       tool::counted(tally.read_back, "case") + ", and pinwatch in none";
  if (tally.by_key != 0) {
    detail += "; in " + std::to_string(tally.by_key) +
              " more, whose bytes cannot be read back, pinwatch gave a new key";
  }
  Result check = sum_up(cases, detail);
  if (check.verdict == kPassed && tally.read_back == 0) check.verdict = kInconclusive;
  return check;
}

Result check_times(const std::string& card) {
  const auto reader = open_reader(card);
  const Cache for_the_hooks = reader->open_cache();
  start_context();
  const auto allocate_on_gpu = [](size_t bytes) {
    return std::shared_ptr<void>(pointer_to(allocate(bytes)),
                                 [](void* memory) { call("cuMemFree_v2", address_of(memory)); });
  };
  Timed timed{
      {64 * kKiB, 2 * kMiB, 64 * kMiB}, allocate_on_gpu, [&] { return reader->open_cache(); }};
  if (!card.empty()) {
    timed.register_and_deregister = [&](Range bytes) { reader->unpin(reader->pin(bytes)); };
  }
  return measure_times(timed);
}

}  // namespace
}  // namespace cuda

Result list_gpus() {
  cuda::start_driver();
  Result list;
  const int count = cuda::get<int>("cuDeviceGetCount");
  for (int gpu = 0; gpu < count; ++gpu) list.parts.push_back({.name = "gpu" + std::to_string(gpu)});
  if (list.parts.empty()) throw CannotRun("the driver finds none");
  return list;
}

void check_gpu(DeviceRun& run, int ordinal, const std::vector<std::string>& cards) {
  cuda::ordinal = ordinal;  // the children inherit it
  const Result transfer =
      run.check(DeviceRun::kTransfer, [&] { return cuda::check_transfer(cards); });
  if (transfer.verdict != Verdict::kPassed) return;
  const std::string& card = transfer.facts.at("card");
  run.check(DeviceRun::kStaleHits, [&] { return cuda::check_stale_hits(card); });
  run.check("driver", cuda::check_driver);
  run.check("times", [&] { return cuda::check_times(card); });
}

}  // namespace pinwatch::selftest
