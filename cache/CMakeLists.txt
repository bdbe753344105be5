add_library(pinwatch_cache OBJECT
  api.cpp backend_io_uring.cpp backend_verbs.cpp covering.cpp file_systems.cpp fork_protection.cpp
  fresh_keys.cpp janitor.cpp lease_slots.cpp lookup.cpp miss.cpp pin_budget.cpp quarantine.cpp
  reclaim.cpp region.cpp setup.cpp
  grants/api.cpp grants/backend_verbs.cpp grants/chains.cpp grants/deaths.cpp grants/fence.cpp
  grants/grant.cpp grants/issue.cpp grants/owners.cpp grants/windows.cpp)
