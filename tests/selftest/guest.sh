# shellcheck shell=bash disable=SC2154
# The checks of `pinwatch selftest` on Soft-RoCE. Sourced by tests/guest/suite.

# selftest_gives STATUS [ARG...]. An emulator may take any time, so the usual limit is lifted.
selftest_gives() {
  local status=0
  shown "${selftest_through[@]}" bin/pinwatch selftest --timeout 190 "${@:2}" || status=$?
  ((status == $1))
}
selftest_through=()

# As `printed`, for words that may be on several lines.
said() { tr -s ' \n' ' ' </var/tmp/output | grep -E -- "$1" >/dev/null; }

each_has_passed() {
  local check
  for check; do printed "^  passed +$check " || return; done
}

# It runs as a user with no privilege and the usual 8 MiB.
check_selftest() {
  local selftest_through=(prlimit --memlock=$((8 << 20)) setpriv --reuid 4321 --regid 4321 --clear-groups)
  chmod a+rw /dev/infiniband/uverbs* && selftest_gives 0 --device rxe0 &&
    each_has_passed transfer stale_hits keys grants preload key_order times &&
    said 'a plain cache went stale in [5-9][0-9] cases' && said 'refused after its fence, in 8 cases\.' &&
    said 'defect windows .* does not enforce their bounds' && said 'binds a window for each rkey' || return
  if [[ $flavour == odp ]]; then
    said "defect odp the device's ODP moves wrong bytes, and pinwatch does not fall back to it"
  else
    said 'passed odp the device has no ODP'
  fi
}

check_selftest_of_a_broken_invalidation() {
  local selftest_through=(env LD_PRELOAD="$PWD/tests/broken/libpinwatch.so.0")
  selftest_gives 1 --device rxe0 && each_has_passed transfer && printed '^  FAILED +stale_hits ' &&
    printed '^  FAILED +keys ' && printed '^  FAILED +grants ' && printed '^  FAILED +preload '
}

selftest_beside_a_port_that_is_down() {
  ip link set rdma1 down && selftest_gives 3 --device rxe1 && said 'skipped transfer port 1 is not active' &&
    selftest_gives 0 && said 'guarantees on rxe0, io_uring\. Skipped: rxe1\.'
}
check_selftest_of_several_devices() { with_a_second_device selftest_beside_a_port_that_is_down; }

check_selftest_with_little_locked_memory() {
  local selftest_through=(prlimit --memlock=$((64 << 10)) setpriv --reuid 4322 --regid 4322 --clear-groups)
  chmod a+rw /dev/infiniband/uverbs* && selftest_gives 3 --device rxe0 && said 'skipped stale_hits it needs a ulimit -l of 1 MiB' &&
    each_has_passed keys
}

check_selftest_in_a_container() {
  local selftest_through=(tests/without)
  selftest_gives 0 && printed 'monitoring mode hooks' && said 'guarantees on rxe0\. Skipped: io_uring\.'
}
