// The words for what the checks have not followed.
#include "tools/findings/finding.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "tools/output/text.h"

namespace pinwatch::tool {
namespace {

struct Explanation {
  std::string_view what;  // for a program, empty
  std::string_view because;
  std::string_view advice;
};

constexpr std::string_view kOnlyTheQuarantine =
    "A buffer that is released while it is in flight there goes unseen. The quarantine still finds "
    "a write after a free.";

// In the order of trace::Gap.
constexpr auto kExplanations = std::to_array<Explanation>({
    {"queue pair",
     "it or its completion queue is from a vendor's own call, or its type has no fixed order of "
     "completions",
     kOnlyTheQuarantine},
    {"queue pair", "the program posts or polls there by mlx5's direct verbs", kOnlyTheQuarantine},
    {"io_uring",
     "the program fills its queue without liburing's shared library, or with flags that are too "
     "new",
     kOnlyTheQuarantine},
    {"libfabric endpoint",
     "it is scalable or shared, its completion queue has no format, or it has transfers with "
     "neither a completion nor a counter",
     kOnlyTheQuarantine},
    {"use of UCX", "the datatype is generic, or UCX is older than 1.13", kOnlyTheQuarantine},
    {"", "its environment lacks the tool's variables",
     "Pass LD_PRELOAD and the variables that start with PINWATCH_ on to it, or put pinwatch run "
     "right in front of it."},
    {"", "it runs as another user",
     "Change the user first, and put pinwatch run right in front of the program."},
    {"", "it cannot reach the tool's shared memory or libraries, as in a container",
     "Put pinwatch run inside the container, right in front of the program."},
    {"", "it is set-user-ID or has capabilities, so the loader ignores LD_PRELOAD",
     "Run the tool as that user, or on a copy of the file."},
    {"", "it is static, or for another word size",
     "If it registers memory, link it dynamically. The programs that it starts are traced as long "
     "as it passes its environment on."},
    {"", "", "Link it dynamically, or run the tool as its user."},
});
static_assert(kExplanations.size() == trace::kGaps.size());

}  // namespace

Finding describe_gap(const Group& group, bool must_be_traced) {
  const Event& first = group.first;
  const auto index = static_cast<size_t>(first.gap);
  const Explanation explanation =
      index < kExplanations.size()
          ? kExplanations.at(index)
          : Explanation{"queue", "of something that a later pinwatch knows", ""};
  Finding finding{Level::kNotice, "", first.stacks.own, {}, std::string(explanation.advice)};
  if (topic_of(first.gap) == Topic::kUntraced) {
    const std::string_view name = first.call.text();
    finding.title = fmt::format("the program {} was not traced, {}, because {}", name, times(group),
                                explanation.because);
    if (first.gap == trace::Gap::kEveryProcess) {
      finding.title =
          "nothing was traced: a static or set-user-ID program does not load the library";
    }
    if (must_be_traced && first.gap != trace::Gap::kStatic) {
      finding.level = Level::kError;
      finding.advice +=
          fmt::format(" If it uses no RDMA, suppress this with untraced:{}", printable(name));
    }
    return finding;
  }
  std::string numbers;
  if (first.gap <= trace::Gap::kRing) {
    numbers = first.gap == trace::Gap::kRing
                  ? fmt::format(" with descriptor {}", fmt::join(group.numbers, ", "))
                  : fmt::format(" {:#x}", fmt::join(group.numbers, ", "));
  }
  finding.title = fmt::format("the transfers of {}{}{} were not followed, {}, because {}",
                              numbers.empty() ? "a " : "", explanation.what, numbers, times(group),
                              explanation.because);
  finding.stacks = {{"seen at", first.stacks.own}};
  return finding;
}

}  // namespace pinwatch::tool
