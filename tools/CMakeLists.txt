find_package(CLI11 REQUIRED)
find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(libdw REQUIRED IMPORTED_TARGET libdw)

# It does not link the library: the tool itself runs without hooks.
add_executable(pinwatch-tool
  main.cpp ${PROJECT_SOURCE_DIR}/runtime/settings.cpp
  commands/attach.cpp commands/doctor.cpp commands/program.cpp
  commands/report.cpp commands/run.cpp commands/target.cpp commands/top.cpp
  analysis/analysis.cpp analysis/findings.cpp analysis/pinned.cpp analysis/ring_reader.cpp analysis/symbolizer.cpp
  analysis/trace_parser.cpp
  output/output_file.cpp output/page.cpp output/text.cpp output/text_report.cpp output/timeline.cpp
  output/trace_writer.cpp)
target_link_libraries(pinwatch-tool PRIVATE
  pinwatch_base CLI11::CLI11 fmt::fmt nlohmann_json::nlohmann_json PkgConfig::libdw)
cmake_path(RELATIVE_PATH CMAKE_INSTALL_FULL_LIBDIR BASE_DIRECTORY ${CMAKE_INSTALL_FULL_BINDIR}
           OUTPUT_VARIABLE bin_to_lib)
target_compile_definitions(pinwatch-tool PRIVATE
  PINWATCH_VERSION="${PROJECT_VERSION}" PINWATCH_BIN_TO_LIB="${bin_to_lib}")
set_target_properties(pinwatch-tool PROPERTIES
  OUTPUT_NAME pinwatch RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
add_dependencies(pinwatch-tool pinwatch-preload)
install(TARGETS pinwatch-tool)
install(FILES ${PROJECT_SOURCE_DIR}/docs/man/pinwatch.1 DESTINATION ${CMAKE_INSTALL_MANDIR}/man1)
install(FILES completion.bash DESTINATION ${CMAKE_INSTALL_DATADIR}/bash-completion/completions RENAME pinwatch)
