#include "tools/findings/repeats.h"

#include <utility>

namespace pinwatch::tool {
namespace {

constexpr size_t kMostRemembered = 200000;
constexpr size_t kMostSites = 1000;

// A buffer that several domains register is no repeat.
uint64_t number_of(Range bytes, uint64_t domains, const Process& process) {
  return mixed(mixed(mixed(mixed(0, process.number), domains), bytes.start), bytes.end);
}

}  // namespace

std::optional<Repeats::Repeat> Repeats::remember(const Event& event, const Process& process) {
  if (buffers_.size() == kMostRemembered) buffers_.clear();
  const auto [entry, is_new] =
      buffers_.try_emplace(number_of(event.range, event.registration.domains, process) ^
                           static_cast<uint64_t>(event.cost.inner));
  return is_new ? std::nullopt : std::optional(Repeat{std::exchange(entry->second, nullptr)});
}

std::optional<Repeats::Repeat> Repeats::add_registration(const Event& event,
                                                         const Process& process) {
  if (process.stands_for_many) return std::nullopt;
  const std::optional<Repeat> own = remember(event, process);
  const std::pair thread(process.number, event.thread);
  if (event.cost.inner) {
    if (inner_.size() == kMostRemembered) inner_.clear();
    inner_[thread] = own;
    return std::nullopt;
  }
  if (const auto inner = inner_.extract(thread)) return own ? inner.mapped() : std::nullopt;
  const bool is_a_hit = event.registration.kind == trace::Kind::kVerbs && !event.cost.pins;
  return is_a_hit ? std::nullopt : own;
}

// A middleware's entry is of the bytes that it was asked for, and its registration of their pages.
void Repeats::add_invalidation(const Event& event, const Process& process) {
  const Loss* loss = nullptr;
  const trace::Registration& hit = event.registration;
  for (const Range bytes : {hit.range, hit.range.pages()}) {
    for (const uint64_t is_inner : {0U, 1U}) {
      const auto buffer = buffers_.find(number_of(bytes, hit.domains, process) ^ is_inner);
      if (buffer == buffers_.end()) continue;
      if (loss == nullptr && losses_.size() < kMostSites) {
        loss = &losses_.try_emplace(event.stacks.own.site_number(), Loss::of(event)).first->second;
      } else if (loss == nullptr) {
        static const Loss elsewhere;
        const auto known = losses_.find(event.stacks.own.site_number());
        loss = known != losses_.end() ? &known->second : &elsewhere;
      }
      buffer->second = loss;
    }
  }
}

}  // namespace pinwatch::tool
