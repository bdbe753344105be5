#include "tools/analysis/analysis.h"

#include <algorithm>

namespace pinwatch::tool {

// A registration has no cause, so --cause does not exclude it.
bool Filter::accepts(const Event& event) const {
  const trace::Registration& hit = event.registration;
  const Range wanted = Range::clamped(address.value_or(0), 1);
  return (causes.empty() || !trace::has_cause(event.type) ||
          std::ranges::count(causes, event.cause) != 0) &&
         event.range.size() >= least_bytes &&
         (!address || event.range.overlaps(wanted) || hit.range.overlaps(wanted)) &&
         (!key || (event.type != Type::kMemoryChange && (hit.lkey == *key || hit.rkey == *key)));
}

Analysis::Analysis(const AnalysisOptions& options, FILE* stream)
    : options_(options), text_(stream) {
  if (options.json_path) json_.emplace(*options.json_path);
  if (options.timeline_path) timeline_.emplace(*options.timeline_path);
  if (options.page_path) page_.emplace(*options.page_path);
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
  // A registration that a cache served is not counted, because the cache reports its own.
  if (event.type == Type::kRegistration &&
      (event.cost.pins || event.registration.kind == trace::Kind::kOdp)) {
    ++registrations_;
  }
  text_.count(event);
  if (!options_.quiet) text_.show(event);
  if (json_) json_->write(to_line(event));
  const Process& process = processes_.add(event);
  findings_.add(event, process);
  if (timeline_) timeline_->add(event, process);
}

void Analysis::flush() {
  if (json_) json_->flush();
}

Analysis::Outcome Analysis::finish(const Ending& ending) {
  const std::vector<Finding> findings =
      findings_.conclude(processes_, ending.saw_every_start && ending.lost == 0);
  Outcome outcome;
  if (!findings.empty() && findings.front().level == Level::kError) {
    outcome.status = options_.error_status;
  }
  if (json_) {
    if (ending.lost != 0) json_->write(line_for_lost(ending.lost));
    outcome.written &= json_->finish();
  }
  if (timeline_) outcome.written &= timeline_->finish();
  if (page_) {
    page_->begin();
    page_->write(render_page(findings, processes_, events_, ending.lost));
    outcome.written &= page_->finish();
  }
  text_.show(findings);
  text_.summarize(ending.registrations.value_or(registrations_), ending.lost);
  return outcome;
}

}  // namespace pinwatch::tool
