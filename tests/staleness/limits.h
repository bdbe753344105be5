#pragma once

#include "tools/selftest/matrix/scene.h"

namespace pinwatch::test {

void add_limit_cells(std::vector<selftest::Cell>& cells);

}  // namespace pinwatch::test
