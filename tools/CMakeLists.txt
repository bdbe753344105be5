optional_headers(dw elfutils/libdwfl.h dwfl_module_addrinfo "elfutils/libdwfl.h"
                 "the pinwatch command shows offsets in place of function names and lines")

add_library(pinwatch-children SHARED children/exec.cpp children/interposers.cpp)
target_link_libraries(pinwatch-children PRIVATE pinwatch pinwatch_base)
target_compile_options(pinwatch-children PRIVATE -fno-rtti)
set_target_properties(pinwatch-children PROPERTIES INSTALL_RPATH $ORIGIN)
pinwatch_interposing_library(pinwatch-children ${PROJECT_SOURCE_DIR}/cmake/libpinwatch-children.map)
install(TARGETS pinwatch-children)

# It does not link the library: the tool itself runs without hooks.
add_executable(pinwatch-tool
  main.cpp ${PROJECT_SOURCE_DIR}/runtime/settings.cpp
  commands/attach.cpp commands/doctor.cpp commands/doctor_job.cpp commands/program.cpp
  commands/report.cpp commands/run.cpp commands/selftest.cpp commands/target.cpp commands/top.cpp
  analysis/analysis.cpp analysis/lines.cpp analysis/parallel_parser.cpp analysis/pinned.cpp analysis/ring_reader.cpp
  analysis/stack.cpp analysis/trace_parser.cpp
  findings/failed_registration.cpp findings/finding.cpp findings/findings.cpp findings/gaps.cpp findings/repeats.cpp
  findings/revocations.cpp findings/slowdowns.cpp findings/suppressions.cpp
  symbols/perf_map.cpp symbols/symbolizer.cpp
  output/output_file.cpp output/page.cpp output/progress_bar.cpp output/text.cpp output/text_report.cpp output/timeline.cpp
  output/trace_writer.cpp)
target_link_libraries(pinwatch-tool PRIVATE
  pinwatch_base CLI11::CLI11 fmt::fmt$<$<BOOL:${PINWATCH_PORTABLE}>:-header-only> nlohmann_json::nlohmann_json
  simdjson::simdjson headers::dw headers::verbs)
target_sources(pinwatch-tool PRIVATE $<$<BOOL:${has_verbs}>:commands/devices.cpp> $<$<BOOL:${has_dw}>:symbols/debug_info.cpp>)
target_sources(pinwatch-tool PRIVATE ${device_trial_sources})
cmake_path(RELATIVE_PATH CMAKE_INSTALL_FULL_LIBDIR BASE_DIRECTORY ${CMAKE_INSTALL_FULL_BINDIR}
           OUTPUT_VARIABLE bin_to_lib)
target_compile_definitions(pinwatch-tool PRIVATE PINWATCH_VERSION_TEXT="${PROJECT_VERSION}")
set_source_files_properties(commands/program.cpp PROPERTIES COMPILE_DEFINITIONS PINWATCH_BIN_TO_LIB="${bin_to_lib}")
cmake_path(RELATIVE_PATH CMAKE_INSTALL_FULL_LIBEXECDIR BASE_DIRECTORY ${CMAKE_INSTALL_FULL_BINDIR}
           OUTPUT_VARIABLE bin_to_libexec)
set_source_files_properties(commands/selftest.cpp PROPERTIES COMPILE_DEFINITIONS PINWATCH_BIN_TO_LIBEXEC="${bin_to_libexec}")
set_target_properties(pinwatch-tool PROPERTIES
  OUTPUT_NAME pinwatch RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
add_dependencies(pinwatch-tool pinwatch-children pinwatch-sanitizer pinwatch-ucp pinwatch-ummunotify)
install(TARGETS pinwatch-tool)
# simdjson is built only as a shared library, so a portable package brings it along.
if(PINWATCH_PORTABLE)
  install(FILES $<TARGET_FILE:simdjson::simdjson> DESTINATION ${CMAKE_INSTALL_LIBEXECDIR}/pinwatch
          RENAME $<TARGET_SONAME_FILE_NAME:simdjson::simdjson>)
  set_property(TARGET pinwatch-tool APPEND PROPERTY INSTALL_RPATH $ORIGIN/${bin_to_libexec}/pinwatch)
  # scripts/demo runs it where it is built. CMake adds no folder that the compiler searches anyway.
  set_property(TARGET pinwatch-tool PROPERTY BUILD_RPATH $<TARGET_FILE_DIR:simdjson::simdjson>)
endif()
install(FILES ${PROJECT_SOURCE_DIR}/docs/man/pinwatch.1 DESTINATION ${CMAKE_INSTALL_MANDIR}/man1)
install(FILES completion.bash DESTINATION ${CMAKE_INSTALL_DATADIR}/bash-completion/completions RENAME pinwatch)
