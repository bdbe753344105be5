#pragma once

#include "notifier/settings.h"

namespace pinwatch::preload {

// With a bad value the preload changes nothing. The notifier says what is wrong when it is asked to
// start.
inline const notifier::Settings& settings() {
  static const auto at_first_use = notifier::Settings::from_environment();
  return at_first_use;
}

}  // namespace pinwatch::preload
