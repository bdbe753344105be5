// Finds functions as the loader does for the program's calls, by reading the objects' own tables.
// dlsym would not do: another library may wrap it, and it skips a symbol that has only an old
// version, as those of libc_malloc_debug have.
//
// The objects up to libc were loaded with the program and stay, so this needs no lock. It calls
// nothing that a sanitizer intercepts, and does not allocate.
//
// Before glibc 2.34, dlsym and pthread_create are in libdl and libpthread. Those count as glibc
// here.
#pragma once

#include <link.h>

#include <string_view>

namespace pinwatch::hooks::search_order {

const link_map& glibc();
const link_map& program();
const link_map& this_library();
// libpinwatch.so, which in the preload is another library.
const link_map& notifier_library();

// Whether the first is searched before the second. All that follow glibc count as equal.
bool precedes(const link_map& first, const link_map& second);

// These give null if no object up to glibc has the function.
void* first_definition(std::string_view name);
void* definition_after(const link_map& object, std::string_view name);

void* in_glibc(std::string_view name);
// It is also true for the loader, which before glibc 2.32 has a free of its own.
bool is_glibc(const link_map* object);
// Whether the part of glibc that has the function is searched before this library.
bool glibc_comes_first(std::string_view name);
// Whether a wrapper of the function, which comes before us, may call our hook as its next one
// although we come after libc.
bool may_be_called_by_wrapper(std::string_view name);

// Whether only hooks of ours define the function between this library and glibc.
bool only_hooks_follow(std::string_view name);

}  // namespace pinwatch::hooks::search_order
