add_library(pinwatch_cache OBJECT
  api.cpp covering.cpp fresh_keys.cpp leases.cpp lookup.cpp miss.cpp quarantine.cpp
  reclaimer.cpp region.cpp retire.cpp setup.cpp backends/io_uring.cpp backends/verbs.cpp)
