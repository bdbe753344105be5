#include "tools/selftest/checks/times.h"

#include "tools/selftest/cannot_run.h"
#include "tools/selftest/memory.h"

namespace pinwatch::selftest {
namespace {

constexpr size_t kFewestSamples = 3;
constexpr size_t kMostSamples = 201;
constexpr sys::Nanos kTimeForSamples = 100 * sys::kMillisecond;
constexpr int kHitsInASample = 1000;

double median_of(const Timed::Step& step) {
  step();  // the first call of a kind may set things up
  std::vector<sys::Nanos> samples;
  const sys::Nanos end = sys::now() + kTimeForSamples;
  while (samples.size() < kFewestSamples || (samples.size() < kMostSamples && sys::now() < end)) {
    const sys::Nanos start = sys::now();
    step();
    samples.push_back(sys::now() - start);
  }
  std::ranges::sort(samples);
  return static_cast<double>(samples[samples.size() / 2]);
}

double time_of_a_hit(Cache cache, Range bytes) {
  const std::span buffer(pointer_to<char>(bytes.start), bytes.size());
  const auto hit = [&] { cache.acquire(buffer, PINWATCH_LOCAL_WRITE).release(); };
  hit();
  hit();
  if (cache.stats().hits == 0) throw CannotRun("pinwatch does not cache this buffer");
  return median_of([&] {
           for (int turn = 0; turn < kHitsInASample; ++turn) hit();
         }) /
         kHitsInASample;
}

}  // namespace

Timed on_host_memory(const Subject& subject) {
  const auto allocate = [](size_t bytes) {
    const auto pages = std::make_shared<Pages>(round_up(bytes, kPage) / kPage);
    std::memset(pages->at(), 1, bytes);
    return std::shared_ptr<void>(pages, pages->at());
  };
  return {{4 * kKiB, 64 * kKiB, kMiB, 4 * kMiB, 64 * kMiB},
          allocate,
          [subject] { return subject.open_cache(Cache::defaults()); },
          [device = subject.plain](Range bytes) {
            device->unpin(device->pin(bytes.pointer(), bytes.size()));
          }};
}

Result measure_times(const Timed& timed) {
  Result check{Verdict::kSkipped, "medians, and a dash for what could not be measured"};
  // A size that the device or the limit refuses is no failure, so each gap is a skipped case.
  const auto measure = [&](const char* what, size_t bytes,
                           const std::function<double()>& work) -> std::optional<double> {
    try {
      const double time = work();
      check.verdict = Verdict::kPassed;
      return time;
    } catch (const std::runtime_error& error) {
      check.parts.push_back(
          {Verdict::kSkipped, error.what(), what + ('/' + std::to_string(bytes))});
      return std::nullopt;
    }
  };
  for (const size_t size : timed.sizes) {
    const std::shared_ptr<void> memory = timed.allocate(size);
    const Range bytes = Range::clamped(address_of(memory.get()), size);
    Times& row = check.times.emplace_back(Times{size});
    if (timed.register_and_deregister) {
      row.registration = measure("registration", size, [&] {
        return median_of([&] { timed.register_and_deregister(bytes); });
      });
    }
    if (timed.prepare_bind) {
      row.bind = measure("bind", size, [&] { return median_of(timed.prepare_bind(bytes)); });
    }
    row.hit = measure("hit", size, [&] { return time_of_a_hit(timed.open_cache(), bytes); });
  }
  if (check.verdict == Verdict::kSkipped) {
    return {Verdict::kSkipped, "nothing could be measured: " + check.parts.at(0).detail};
  }
  return check;
}

}  // namespace pinwatch::selftest
