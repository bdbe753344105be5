// The report for people, in the pieces that are printed while the checks run.
#pragma once

#include "tools/selftest/report.h"

namespace pinwatch::selftest {

std::string format_machine(const Report& report);
std::string format_heading(const std::string& device);
// Without `each_case` it has only the first few cases that have failed, and the names of the
// limits.
std::string format_check(const Result& check, bool each_case);
std::string format_conclusion(const Report& report);

}  // namespace pinwatch::selftest
