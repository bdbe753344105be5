add_library(pinwatch_cache OBJECT
  api.cpp backend_io_uring.cpp backend_verbs.cpp janitor.cpp lease_slots.cpp lookup.cpp miss.cpp
  reclaim.cpp region.cpp setup.cpp)
