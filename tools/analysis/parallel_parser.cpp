#include "tools/analysis/inputs.h"

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <utility>

namespace pinwatch::tool {
namespace {

constexpr size_t kMostThreads = 4;
constexpr size_t kMostBatches = 16;  // for each thread

// The events of one read, which is of 1 MiB at most.
struct Batch {
  std::vector<Event> events;
  size_t bytes = 0;
  std::optional<uint64_t> lost;  // only in the last batch of a file
  std::exception_ptr failure;
};

// A thread that parses every `step`th file, as far ahead as there is room.
class Worker {
 public:
  Worker(std::span<const std::string> paths, size_t step, const TraceParser::Name& name)
      : thread_([=, this](const std::stop_token& stop) { run(paths, step, name, stop); }) {}

  Batch pop() {
    std::unique_lock guard(mutex_);
    changed_.wait(guard, [&] { return !batches_.empty(); });
    Batch batch = std::move(batches_.front());
    batches_.pop_front();
    changed_.notify_all();
    return batch;
  }

 private:
  struct Stopped : std::exception {};

  void run(std::span<const std::string> paths, size_t step, const TraceParser::Name& name,
           const std::stop_token& stop) {
    TraceParser parser(name);
    Batch batch;
    const auto push = [&] {
      std::unique_lock guard(mutex_);
      changed_.wait(guard, stop, [&] { return batches_.size() < kMostBatches; });
      batches_.push_back(std::exchange(batch, {}));
      changed_.notify_all();
    };
    try {
      for (size_t index = 0; index < paths.size(); index += step) {
        batch.lost = parser.parse(
            paths[index], [&](const Event& event) { batch.events.push_back(event); },
            [&](size_t bytes) {
              if (stop.stop_requested()) throw Stopped();
              batch.bytes = bytes;
              push();
            });
        push();
      }
    } catch (const std::exception&) {
      batch.failure = std::current_exception();
      push();
    }
  }

  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<Batch> batches_;
  std::jthread thread_;  // last, so that it ends first
};

}  // namespace

uint64_t parse_in_parallel(std::span<const std::string> paths, const TraceParser::Name& name,
                           const std::function<void(const Event&)>& take,
                           const std::function<void(size_t bytes)>& progress) {
  std::mutex naming;
  const TraceParser::Name name_alone = [&](std::vector<Frame> frames, const Event& event) {
    const std::lock_guard guard(naming);
    return name(std::move(frames), event);
  };
  const size_t threads = std::min(
      std::clamp<size_t>(std::thread::hardware_concurrency(), 1, kMostThreads), paths.size());
  std::deque<Worker> workers;
  for (size_t first = 0; first < threads; ++first) {
    workers.emplace_back(paths.subspan(first), threads, name_alone);
  }
  uint64_t lost = 0;
  for (size_t file = 0; file < paths.size();) {
    const Batch batch = workers[file % threads].pop();
    std::ranges::for_each(batch.events, std::cref(take));
    if (batch.failure) std::rethrow_exception(batch.failure);
    progress(batch.bytes);
    add_at_most(lost, batch.lost.value_or(0));
    if (batch.lost) ++file;
  }
  return lost;
}

}  // namespace pinwatch::tool
