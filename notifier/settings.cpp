#include "notifier/settings.h"

#include <cstdlib>
#include <string_view>

namespace pinwatch::notifier {
namespace {

std::string_view variable(const char* name) {
  const char* value = secure_getenv(name);
  return value != nullptr ? value : "";
}

}  // namespace

Settings Settings::from_environment() {
  Settings settings;
  const std::string_view sources = variable("PINWATCH_SOURCES");
  const bool both = sources.empty() || sources == "both";
  settings.hooks = both || sources == "hooks";
  settings.kernel = both || sources == "kernel";
  if (!settings.hooks && !settings.kernel && sources != "none") {
    settings.error = "PINWATCH_SOURCES must be both, hooks, kernel or none";
  }
  const std::string_view strict = variable("PINWATCH_STRICT");
  settings.strict = strict == "1";
  if (!settings.strict && !strict.empty() && strict != "0") {
    settings.error = "PINWATCH_STRICT must be 0 or 1";
  }
  return settings;
}

}  // namespace pinwatch::notifier
