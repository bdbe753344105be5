# RHEL 8 and SLES 15 have GCC 8 and 7 as their default.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 11)
  message(FATAL_ERROR "pinwatch needs GCC 11 or later, and this is GCC ${CMAKE_CXX_COMPILER_VERSION}. "
                      "Name a newer one in CC and CXX, and configure in a new folder.")
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_C_STANDARD 11)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

add_compile_options(-Wall -Wextra -Wpedantic -Wshadow -Wconversion
                    $<$<BOOL:${PINWATCH_WERROR}>:-Werror>)
add_compile_definitions(PINWATCH_CHECKS=$<BOOL:${PINWATCH_CHECKS}>)
include_directories(${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)

if(PINWATCH_SANITIZE)
  add_compile_options(-fsanitize=${PINWATCH_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  # A hit may read the zeroes that stand in for a region, or for a cache in the child of a fork.
  add_compile_options(-fno-sanitize=vptr)
  # ThreadSanitizer ignores fences. Ours order atomics only, so that hides nothing.
  add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-tsan>)
  add_link_options(-fsanitize=${PINWATCH_SANITIZE})
endif()

# A build without an optional part lacks some symbols of the version scripts, which lld refuses.
include(CheckLinkerFlag)
check_linker_flag(CXX LINKER:--undefined-version PINWATCH_LINKER_CHECKS_VERSIONS)
add_link_options($<$<BOOL:${PINWATCH_LINKER_CHECKS_VERSIONS}>:LINKER:--undefined-version>)

if(PINWATCH_PORTABLE)
  add_link_options(-static-libstdc++ LINKER:--as-needed)
endif()

# A library with hooks is never unloaded, since its threads and other objects' calls outlive any
# handle. It binds at load, since lazy binding would run the loader inside a hook.
function(pinwatch_interposing_library target symbol_map)
  target_link_options(${target} PRIVATE
    LINKER:--version-script=${symbol_map} LINKER:-z,nodelete LINKER:-z,now LINKER:--no-undefined)
  # Loading the C++ runtime would double what the preload adds to a program's start, and would put
  # the system's in place of a newer one that the program brings along.
  if(NOT PINWATCH_SANITIZE)
    target_link_options(${target} PRIVATE
      -static-libstdc++ LINKER:--exclude-libs,ALL LINKER:--gc-sections LINKER:--as-needed)
  endif()
  set_property(TARGET ${target} APPEND PROPERTY LINK_DEPENDS ${symbol_map})
endfunction()
