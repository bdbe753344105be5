add_library(pinwatch_grants OBJECT
  api.cpp backend_verbs.cpp chains.cpp fence.cpp issue.cpp owners.cpp process_exits.cpp windows.cpp)
