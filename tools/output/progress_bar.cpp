#include "tools/output/outputs.h"

#include <fmt/format.h>
#include <unistd.h>

#include "tools/output/text.h"

namespace pinwatch::tool {
namespace {

constexpr sys::Nanos kBetweenDrawings = 100 * sys::kMillisecond;
constexpr size_t kCells = 30;
constexpr size_t kWidth = 72;

}  // namespace

ProgressBar::ProgressBar(uint64_t total)
    : total_(total),
      next_drawing_(isatty(STDERR_FILENO) != 0 ? sys::now() + kBetweenDrawings : sys::kNever) {}

// The cursor is left at the start of the line, so that a message takes the bar's place.
void ProgressBar::advance(size_t bytes) {
  done_ += bytes;
  if (sys::now() < next_drawing_) return;
  next_drawing_ = sys::now() + kBetweenDrawings;
  std::string line = format_bytes(done_);
  if (done_ <= total_) {
    line = fmt::format("[{:<{}}] {:3} %, {} of {}", std::string(kCells * done_ / total_, '#'),
                       kCells, 100 * done_ / total_, line, format_bytes(total_));
  }
  put(stderr, fmt::format("{:<{}}\r", "reading " + line, kWidth));
  is_drawn_ = true;
}

ProgressBar::~ProgressBar() {
  if (is_drawn_) put(stderr, std::string(kWidth, ' ') + '\r');
}

}  // namespace pinwatch::tool
