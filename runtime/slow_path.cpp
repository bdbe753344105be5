#include "runtime/slow_path.h"

constinit pinwatch::ForkWiped<pinwatch::SlowPathFlags> pinwatch::slow_path;
