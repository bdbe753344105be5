add_library(pinwatch_runtime OBJECT
  fork_pins.cpp pin_budget.cpp settings.cpp slow_path.cpp summary.cpp worker.cpp)
