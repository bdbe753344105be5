// --html: one page that needs no other file, and runs no script.
#pragma once

#include "tools/analysis/findings.h"

namespace pinwatch::tool {

std::string render_page(const std::vector<Finding>& findings, const Processes& processes,
                        uint64_t events, uint64_t lost);

}  // namespace pinwatch::tool
