#include "tools/output/outputs.h"

#include "trace/line.h"

namespace pinwatch::tool {

std::string to_line(const Event& event) {
  std::string line;
  trace::LineWriter(line).add_event(
      event, event.host, event.stacks, [](const Stack& stack) { return stack.frames(); },
      [](const Frame& frame) {
        return trace::FrameNames{frame.module, frame.offset, frame.function, frame.file,
                                 frame.line};
      });
  return line;
}

std::string line_for_lost(uint64_t count) {
  std::string line;
  trace::LineWriter(line).add_lost(count);
  return line;
}

std::string json_string(std::string_view text) {
  std::string quoted;
  trace::LineWriter(quoted).add_value(text);
  return quoted;
}

}  // namespace pinwatch::tool
