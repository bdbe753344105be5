#include "tools/analysis/analysis.h"

#include <sys/stat.h>

#include <algorithm>

#include "tools/failure.h"

namespace pinwatch::tool {
namespace {

// It is false of devices, so any number of outputs may go to /dev/null.
bool is_same_file(const std::string& one, const std::string& other) {
  struct stat first {};
  struct stat second {};
  return stat(one.c_str(), &first) == 0 && stat(other.c_str(), &second) == 0 &&
         !S_ISCHR(first.st_mode) && first.st_dev == second.st_dev && first.st_ino == second.st_ino;
}

}  // namespace

// A registration has no cause, so --cause does not exclude it.
bool Filter::accepts(const Event& event) const {
  if (event.type > Type::kSlowdown) return true;
  const trace::Registration& hit = event.registration;
  const Range wanted = Range::clamped(address.value_or(0), 1);
  return (causes.empty() || !trace::has_cause(event.type) ||
          std::ranges::count(causes, event.cause_name()) != 0) &&
         event.range.size() >= least_bytes &&
         (!address || event.range.overlaps(wanted) || hit.range.overlaps(wanted)) &&
         (!key ||
          (trace::has_registration(event.type) &&
           (hit.lkey == *key || hit.rkey == *key || (hit.wide_key != 0 && hit.wide_key == *key))));
}

Analysis::Analysis(const AnalysisOptions& options, FILE* stream)
    : options_(options), text_(stream) {
  for (const std::string& path : options.suppression_paths) suppressions_.read(path);
  if (options.json_path) json_.emplace(*options.json_path);
  if (options.timeline_path) timeline_.emplace(*options.timeline_path);
  if (options.page_path) page_.emplace(*options.page_path);
  check_outputs_against(options.suppression_paths);
  const std::vector<std::string> outputs = output_paths();
  for (auto one = outputs.begin(); one != outputs.end(); ++one) {
    if (std::any_of(outputs.begin(), one,
                    [&](const auto& other) { return is_same_file(*one, other); })) {
      throw Failure(kBadUsage, "two outputs would both be written to " + *one);
    }
  }
}

void Analysis::check_outputs_against(std::span<const std::string> inputs) const {
  for (const std::string& output : output_paths()) {
    if (std::ranges::any_of(inputs,
                            [&](const auto& input) { return is_same_file(input, output); })) {
      throw Failure(kBadUsage, output + " is one of the files to read");
    }
  }
}

std::vector<std::string> Analysis::output_paths() const {
  std::vector<std::string> paths;
  if (json_) paths.push_back(json_->path());
  if (timeline_) paths.push_back(timeline_->path());
  if (page_) paths.push_back(page_->path());
  return paths;
}

void Analysis::begin() {
  if (json_) json_->begin();
}

void Analysis::add(const Event& event) {
  if (!options_.filter.accepts(event)) return;
  ++events_;
  const trace::Kind kind = event.registration.kind;
  // A registration that a cache served is not counted, because the cache reports its own.
  if (event.type == Type::kRegistration &&
      (event.cost.pins || kind == trace::Kind::kOdp || kind == trace::Kind::kDmaBuf)) {
    ++registrations_;
  }
  has_failures_ |= event.type == Type::kFailedRegistration;
  text_.count(event);
  const Process& process = processes_.add(event);
  if (!options_.quiet) text_.show(event, process);
  if (json_) json_->write(to_line(event));
  const std::optional<Finding> error = findings_.add(event, process);
  if (error && options_.shows_errors_early && ++errors_shown_ <= 10) text_.show_early(*error);
  slowdowns_.note_use(event);
  // The sanitizer's own checks decide what is slow.
  if (event.type == Type::kSlowdown && !event.sanitized) {
    slowdowns_.add(event.reason, event.count, event.stacks.own);
  }
  if (timeline_) timeline_->add(event, process);
}

void Analysis::flush() {
  if (json_) json_->flush();
}

Analysis::Outcome Analysis::finish(const Ending& ending) {
  const std::vector<Finding> findings =
      findings_.conclude(processes_, ending.saw_every_start && ending.lost == 0);
  const std::vector<Slowdown> slowdowns =
      slowdowns_.conclude(findings_.has_repeated_registrations());
  const auto errors =
      static_cast<size_t>(std::ranges::count(findings, Level::kError, &Finding::level));
  Outcome outcome;
  if (errors != 0) outcome.status = options_.error_status;
  if (json_) {
    if (ending.lost != 0) json_->write(line_for_lost(ending.lost));
    outcome.written &= json_->finish();
  }
  if (timeline_) outcome.written &= timeline_->finish();
  if (page_) {
    page_->begin();
    page_->write(render_page(findings, slowdowns, processes_, events_, ending.lost));
    outcome.written &= page_->finish();
  }
  text_.show(findings);
  text_.show(slowdowns);
  if (!options_.is_silent_if_clean || !findings.empty() || ending.lost != 0) {
    text_.summarize({.registrations = ending.registrations.value_or(registrations_),
                     .lost = ending.lost,
                     .errors = errors,
                     .suppressed = findings_.suppressed(),
                     .unfollowed = findings_.shown(Topic::kUnfollowed),
                     .untraced = findings_.shown(Topic::kUntraced),
                     .still_running = ending.still_running});
  }
  return outcome;
}

}  // namespace pinwatch::tool
