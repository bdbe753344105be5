#pragma once

namespace pinwatch::notifier {

// What the environment asks for.
struct Settings {
  bool hooks = true;
  bool kernel = true;
  bool strict = false;
  const char* error = nullptr;  // a sentence for the user, if a variable has a bad value

  static Settings from_environment();
};

}  // namespace pinwatch::notifier
