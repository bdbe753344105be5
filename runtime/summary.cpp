#include "runtime/summary.h"

#include "base/containers/arena.h"

namespace pinwatch::summary {
namespace {

PINWATCH_FORK_WIPED(Record, only);

}  // namespace

Record& record() { return only; }

}  // namespace pinwatch::summary
