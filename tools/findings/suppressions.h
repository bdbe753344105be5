// The findings that the user does not want to see. docs/tool.md gives the file's format.
#pragma once

#include "tools/findings/finding.h"

namespace pinwatch::tool {

class Suppressions {
 public:
  // A bad line is a Failure that names it.
  void read(const std::string& path);

  [[nodiscard]] bool hide(Topic topic, const trace::Stacks<Stack>& stacks) const;
  // For the name of a program.
  [[nodiscard]] bool hide(Topic topic, std::string_view name) const;

 private:
  struct Rule {
    uint32_t topics;  // a bit for each
    std::string pattern;
  };

  [[nodiscard]] uint32_t topics_of(const Stack& stack) const;

  std::vector<Rule> rules_;
};

}  // namespace pinwatch::tool
