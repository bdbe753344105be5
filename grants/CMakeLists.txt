if(has_verbs)
  add_library(pinwatch_grants OBJECT
    api.cpp backend_verbs.cpp binder.cpp chains.cpp fence.cpp issue.cpp owners.cpp windows.cpp)
  target_link_libraries(pinwatch_grants PRIVATE headers::verbs)
else()
  add_library(pinwatch_grants OBJECT without_verbs.cpp)
endif()
