add_library(pinwatch_trace OBJECT
  file.cpp status.cpp trace.cpp unwind.cpp)
