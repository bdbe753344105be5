find_package(CLI11 REQUIRED)
find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(libdw REQUIRED IMPORTED_TARGET libdw)

# It does not link the library: the tool itself runs without hooks.
add_executable(pinwatch-tool
  json_report.cpp main.cpp program.cpp run.cpp symbolizer.cpp text_report.cpp
  trace_reader.cpp ${PROJECT_SOURCE_DIR}/notifier/settings.cpp)
target_link_libraries(pinwatch-tool PRIVATE
  CLI11::CLI11 fmt::fmt nlohmann_json::nlohmann_json PkgConfig::libdw)
cmake_path(RELATIVE_PATH CMAKE_INSTALL_FULL_LIBDIR BASE_DIRECTORY ${CMAKE_INSTALL_FULL_BINDIR}
           OUTPUT_VARIABLE bin_to_lib)
target_compile_definitions(pinwatch-tool PRIVATE
  PINWATCH_VERSION="${PROJECT_VERSION}" PINWATCH_BIN_TO_LIB="${bin_to_lib}")
set_target_properties(pinwatch-tool PROPERTIES
  OUTPUT_NAME pinwatch RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
add_dependencies(pinwatch-tool pinwatch-preload)
install(TARGETS pinwatch-tool)
