#pragma once

#include "tools/selftest/report.h"

namespace pinwatch::selftest {

// For a result's way from a child process to its parent.
std::string encode(const Result& result);
Result decode(const std::string& text);

// What --json prints. docs/selftest.md has the fields.
std::string to_json(const Report& report);

}  // namespace pinwatch::selftest
