add_library(pinwatch_notifier OBJECT
  announcements.cpp api.cpp bypass.cpp companions.cpp kernel_source.cpp ladder.cpp last_thread.cpp notifier.cpp
  registry.cpp release.cpp settings.cpp single_thread.cpp status.cpp survey.cpp thread_census.cpp
  thread_stacks.cpp trace.cpp trace_file.cpp unwind.cpp userfaultfd.cpp whole_mappings.cpp)

# Its start routine runs before a sanitizer's.
set_source_files_properties(thread_stacks.cpp PROPERTIES COMPILE_OPTIONS "-O2;-fno-sanitize=all")
