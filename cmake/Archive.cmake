# libpinwatch.a has one object, into which all layers are linked beforehand. So a linker also takes the files that
# only have constructors. Its C interface is hidden and every other name is local, so a plugin exports nothing of it,
# and keeps to its own copy beside any other.
set(folder ${PROJECT_BINARY_DIR}/archive)
set(symbol_map ${PROJECT_SOURCE_DIR}/cmake/libpinwatch.map)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${symbol_map})
file(READ ${symbol_map} text)
string(REGEX MATCHALL "pinwatch_[a-z_]+" names "${text}")
list(FILTER names EXCLUDE REGEX "^pinwatch_private")
list(JOIN names "\n" text)
file(CONFIGURE OUTPUT ${folder}/names.txt CONTENT "${text}\n")
# A definition gets the narrowest visibility that any object gives its name.
list(JOIN names ", " text)
file(CONFIGURE OUTPUT ${folder}/hidden.s CONTENT ".hidden ${text}\n")

add_library(pinwatch_archive_only OBJECT ${PROJECT_SOURCE_DIR}/base/loader/stay_loaded.cpp)
set(objects)
foreach(part ${layers} pinwatch_archive_only)
  list(APPEND objects $<TARGET_OBJECTS:${part}>)
  # objcopy cannot make a unique symbol local.
  target_compile_options(${part} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-gnu-unique>)
endforeach()

# Our constructors get priorities that no program may use, and so run before all of the plugin's own.
set(earlier)
foreach(step 1 2 3 4)
  list(APPEND earlier --rename-section .init_array.0010${step}=.init_array.0009${step})
endforeach()

# The C++ groups are dissolved, or a linker could keep the program's copy of a template and drop the one that we call.
add_custom_command(OUTPUT ${folder}/pinwatch.o VERBATIM COMMAND_EXPAND_LISTS WORKING_DIRECTORY ${folder}
  DEPENDS ${layers} pinwatch_archive_only pinwatch_unwinder ${objects} ${folder}/names.txt
  COMMAND ${CMAKE_CXX_COMPILER} -r -nostdlib $<$<STREQUAL:${CMAKE_CXX_COMPILER_ID},GNU>:-flinker-output=nolto-rel>
          -Wa,--noexecstack -Wl,--force-group-allocation -o pinwatch.o
          ${objects} $<TARGET_FILE:pinwatch_unwinder> hidden.s
  COMMAND ${CMAKE_OBJCOPY} --keep-global-symbols=names.txt ${earlier} $<$<BOOL:${PROJECT_IS_TOP_LEVEL}>:--strip-debug> pinwatch.o)

add_library(pinwatch-static STATIC ${folder}/pinwatch.o)
add_library(pinwatch::static ALIAS pinwatch-static)
set_target_properties(pinwatch-static PROPERTIES OUTPUT_NAME pinwatch EXPORT_NAME static LINKER_LANGUAGE CXX
  ARCHIVE_OUTPUT_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY})
target_include_directories(pinwatch-static INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
set(archive_needs -lstdc++ -ldl -lpthread)
target_link_libraries(pinwatch-static INTERFACE ${archive_needs})
