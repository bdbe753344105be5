add_library(pinwatch_runtime OBJECT
  fork_pins.cpp pin_budget.cpp process_threads.cpp settings.cpp slow_path.cpp worker.cpp)
