add_library(pinwatch_trace OBJECT
  file.cpp slowdowns.cpp stacks.cpp status.cpp trace.cpp unwind.cpp)
target_link_libraries(pinwatch_trace PRIVATE headers::unwind)
