# The libraries need only a compiler. Each further dependency is optional, and has_<name> says whether
# it was found. They open libibverbs, libfabric, libunwind and libdw at run time, so for those only the
# headers count.
include(CheckCXXSourceCompiles)

# Before glibc 2.34 these are libraries of their own. They must come after ours, which hook them.
foreach(language C CXX)
  string(APPEND CMAKE_${language}_STANDARD_LIBRARIES " -ldl -lpthread")
endforeach()

function(report_missing what effect)
  if(PINWATCH_REQUIRE_ALL)
    message(SEND_ERROR "pinwatch: ${what} was not found, and PINWATCH_REQUIRE_ALL is on")
  else()
    message(STATUS "pinwatch: ${what} was not found, so ${effect}")
  endif()
endfunction()

# `symbol` is the newest that we use. It makes the target headers::<name>, which is empty if they are missing.
function(optional_headers name header symbol what effect)
  add_library(headers::${name} INTERFACE IMPORTED)
  string(TOUPPER ${name} upper)
  option(PINWATCH_WITH_${upper} "Use ${header} if it is there" ON)
  if(NOT PINWATCH_WITH_${upper})
    message(STATUS "pinwatch: PINWATCH_WITH_${upper} is off, so ${effect}")
    set(has_${name} OFF PARENT_SCOPE)
    return()
  endif()
  find_path(PINWATCH_${upper}_INCLUDE_DIR ${header})
  if(PINWATCH_${upper}_INCLUDE_DIR)
    set(CMAKE_REQUIRED_INCLUDES ${PINWATCH_${upper}_INCLUDE_DIR})
    set(CMAKE_REQUIRED_QUIET ON)
    set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
    check_cxx_source_compiles("#include <${header}>\nusing Needed = decltype(${symbol});" PINWATCH_${upper}_IS_USABLE)
  endif()
  set(has_${name} ${PINWATCH_${upper}_IS_USABLE} PARENT_SCOPE)
  if(PINWATCH_${upper}_IS_USABLE)
    target_include_directories(headers::${name} INTERFACE ${PINWATCH_${upper}_INCLUDE_DIR})
    target_compile_definitions(headers::${name} INTERFACE PINWATCH_HAS_${upper}_HEADERS)
  else()
    # The next run looks again.
    unset(PINWATCH_${upper}_IS_USABLE CACHE)
    unset(PINWATCH_${upper}_INCLUDE_DIR CACHE)
    report_missing("${what}" "${effect}")
  endif()
endfunction()

optional_headers(verbs infiniband/verbs.h ibv_unimport_pd "infiniband/verbs.h of rdma-core 32 or later"
                 "the cache over libibverbs, grants and the preload's caching of ibv_reg_mr are off")
optional_headers(fabric rdma/fi_ext.h fi_import_fid "rdma/fi_ext.h of libfabric 1.13 or later"
                 "the cache over libfabric and the memory monitor for libfabric are off")
optional_headers(uring liburing.h io_uring_register "liburing.h of liburing 2.3 or later"
                 "the preload does not follow a program's own io_uring buffers")
optional_headers(unwind libunwind.h unw_step "libunwind.h" "traces take their stacks from the compiler's unwinder")

# Sets `enabled` to OFF unless each package is there. An entry is its name, a space and its lowest version.
macro(needs_packages enabled effect)
  foreach(entry ${ARGN})
    string(REPLACE " " ";" package ${entry})
    list(GET package 0 package_name)
    if(${enabled})
      find_package(${package} QUIET)
      if(NOT ${package_name}_FOUND)
        report_missing("${entry} or later" "${effect}")
        set(${enabled} OFF)
      endif()
    endif()
  endforeach()
endmacro()
