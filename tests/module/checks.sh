# shellcheck shell=bash disable=SC2154
# The checks of a guest that has the kernel module. Sourced by tests/guest/suite.

# Two NUMA nodes, the debugging of slabs and pages, and a record of who allocated each object.
# shellcheck disable=SC2034
module_kernel_options='numa=fake=2 numa_balancing=disable slub_debug=FZP;FZPU,kmalloc-*,radix_tree_node page_poison=1'

# These wait for a write with a wrong key, which the Soft-RoCE of Linux 5.10 never completes, or are too slow on it.
# shellcheck disable=SC2034
declare -A module_left_out=([5.10]="verbs open_mpi selftest")

# The io_uring of older kernels pins fewer kinds of memory than Soft-RoCE.
on_real_pins() { if [[ $flavour == odp ]]; then "$@"; else MATRIX_ON_RDMA=1 "$@"; fi; }

with_and_without_hooks() { "$@" && PINWATCH_SOURCES=module "$@"; }

module_device() { on_real_pins unskipped tests/module-test --gtest_filter='ModuleDe*:ModuleSetting.*'; }

module_source() {
  mkdir -p /run/disk && mkfs.ext4 -qF -b 4096 /dev/ram0 2>/dev/null && mount /dev/ram0 /run/disk &&
    on_real_pins with_and_without_hooks unskipped tests/module-test --gtest_filter='ModuleSource.*:ModuleDiskFile.*'
}

module_hits_under_each_allocator() {
  local allocator
  for allocator in libjemalloc.so.2 libmimalloc.so.2 libtcmalloc_minimal.so.4; do
    on_real_pins with_and_without_hooks unskipped env LD_PRELOAD=$allocator tests/module-test \
      --gtest_filter='*NoHitMakes*:*NorWhile*' || return
  done
}

# The Soft-RoCE of Linux 5.10 never completes a write with a wrong key.
module_keys() {
  local filter='*'
  [[ $flavour != 5.10 ]] || filter='-*ARawCall*:*NoFurtherCall*'
  with_and_without_hooks unskipped env LD_PRELOAD="$preload" tests/module-keys-test --gtest_filter="$filter"
}

module_adapters() {
  local mode
  with_and_without_hooks unskipped env LD_PRELOAD="$PWD/lib/libpinwatch-ummunotify.so" tests/ummunotify-test || return
  for mode in bistro none; do
    unskipped env LD_PRELOAD="$preload" UCX_MEM_MMAP_HOOK_MODE=$mode tests/ucx-test &&
      with_and_without_hooks unskipped env LD_PRELOAD="$preload" UCX_MEM_MMAP_HOOK_MODE=$mode tests/middleware-test || return
  done
}

module_tool() {
  shown bin/pinwatch doctor && printed 'mode: module' && printed 'ok +module' &&
    shown env PINWATCH_SOURCES=hooks bin/pinwatch doctor && printed 'module +turned off' || return
  [[ $flavour == 5.10 ]] || { check_use_after_unmap && check_tool_reports_a_revocation; } || return
  shown env PINWATCH_SOURCES=module bin/pinwatch run -- examples/verbs-cache && printed ' 3 invalidations \(3 unmapped'
}

# With the module no case may be a limit, and shared memory is cached too.
module_selftest() {
  selftest_gives 0 --device rxe0 --verbose && printed 'monitoring mode module' && said 'and pinwatch in none[.;]' &&
    ! printed ': limit' && said 'munmap/function/memfd: passed, the plain cache went stale -' &&
    said 'madv_remove_by_an_alias/raw/shared: passed, the plain cache went stale -'
}

declare -A module_matrix_skips=([odp]=0 [6.12]=24 [pinned]=24 [5.10]=39)
module_matrix() { (cd /var/tmp && MATRIX_SKIPS=${module_matrix_skips[$flavour]} on_real_pins "$OLDPWD/tests/host-linked" "$OLDPWD/lib/libmatrix.so"); }

module_soak() {
  SOAK_BESIDE_COMPACTION=1 tests/soak 30 21 && SOAK_BESIDE_COMPACTION=1 PINWATCH_SOURCES=module tests/soak 30 22 &&
    SOAK_BESIDE_COMPACTION=1 LD_PRELOAD=libjemalloc.so.2 MALLOC_CONF=dirty_decay_ms:0 tests/soak 15 23
}

# The tests that are left out expect a cost or a gap of userfaultfd.
module_library() {
  local of_userfaultfd='-Modes.*:*DiscardMayBeUnderWay:OdpPolicy.ASharedFileGetsIt:SharedStore.*:TheBreak.AMappingWhere*'
  # Before Linux 5.19, write protection is an event for a watch on pages that are not pinned.
  [[ $flavour != 5.10 ]] || of_userfaultfd+=:Events.NothingHappensWhileThePagesStay
  RC_PARAMS='seed=1 max_success=10' tests/library-test --gtest_filter="$of_userfaultfd"
}

module_engines() {
  with_and_without_hooks tests/engines-test && tests/transports-test && check_transfer_engine
}

module_open_mpi() { check_open_mpi_over_ucx && check_open_mpi_over_libfabric; }
module_verbs() { check_verbs_cache && check_verbs_odp && check_preload && check_grants && check_sanitizer_on_verbs; }
module_generated_programs() { check_generated_programs; }

# The module lies where other modules' initialisation was, so some of their objects are listed too.
objects_of_the_module() {
  grep -shF '[pinwatch]' /sys/kernel/debug/slab/{kmalloc-cg-*,radix_tree_node}/alloc_traces /sys/kernel/slab/*/alloc_calls \
    /proc/vmallocinfo | grep -oE '\w+\+0x\w+' | sort || true
}
address_spaces() { awk '{ print $1 }' /sys/kernel/slab/mm_struct/objects; }
anonymous_kibibytes() { awk '/ctive\(anon\)/ { sum += $2 } /^Shmem:/ { sum -= $2 } END { print sum }' /proc/meminfo; }
unused() { [[ $(</sys/module/pinwatch/refcnt) == 0 ]]; }

# It comes last, so that it also finds the warnings of every other check.
stress_and_unload() {
  local objects memory spaces tries=100
  mount -t debugfs none /sys/kernel/debug
  objects=$(objects_of_the_module)
  [[ $(</sys/kernel/slab/kmalloc-256/poison) == 1 && $({ objects_of_the_module; } 3</dev/pinwatch) != "$objects" ]] ||
    { echo "a fault or a leak would not show"; return 1; }
  memory=$(anonymous_kibibytes) spaces=$(address_spaces)
  tests/module-stress "$@" || return
  until unused; do ((tries--)) && sleep 0.1 || return; done
  sleep 2
  echo "before and after: $memory and $(anonymous_kibibytes) KiB of anonymous memory, $spaces and $(address_spaces) address spaces"
  (($(anonymous_kibibytes) < memory + 2048 && $(address_spaces) < spaces + 8)) &&
    ! comm -13 <(echo "$objects") <(objects_of_the_module) | grep . &&
    rmmod pinwatch && [[ ! -e /dev/pinwatch ]] && insmod /run/pinwatch.ko &&
    ! dmesg | grep -A25 -E 'WARNING|BUG|Call Trace|pagealloc:|overwritten'
}
module_unloads_after_a_short_stress() { stress_and_unload 16 1; }
module_unloads_after_stress() { stress_and_unload 200 2; }
