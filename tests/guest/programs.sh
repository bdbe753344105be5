# shellcheck shell=bash disable=SC2154
# Checks of Debian's programs, and of plain ones of ours, under the tool. Sourced by `suite`.

traced=(bin/pinwatch run --)
preload=$PWD/lib/libpinwatch-preload.so

# Runs a command, shows what it printed, and leaves that in /var/tmp/output.
shown() {
  local status=0
  timeout 200 "$@" >/var/tmp/output 2>&1 || status=$?
  cat /var/tmp/output
  return "$status"
}
printed() { grep -qE -- "$1" /var/tmp/output; }

# Runs a server and, once `ready` succeeds, a client. Both must succeed, and have registered.
#   both_ends READY SERVER... --- CLIENT...
both_ends() {
  local ready=$1 server=() id
  shift
  while [[ $1 != --- ]]; do server+=("$1") && shift; done
  shift
  timeout 200 "${traced[@]}" "${server[@]}" >/var/tmp/server 2>&1 &
  id=$!
  until "$ready"; do kill -0 "$id" && sleep 0.2 || return; done
  shown "${traced[@]}" "$@" || kill "$id"
  wait "$id" && cat /var/tmp/server && printed 'summary: [1-9]' && grep -q 'summary: [1-9]' /var/tmp/server
}
listens_on_tcp() { ss -ltn | grep -q :18515; }
listens_on_rdma() { rdma resource show cm_id | grep -q LISTEN; }

check_rc_pingpong() {
  local command=(ibv_rc_pingpong -d rxe0 -g 1 -n 50 -c)
  both_ends listens_on_tcp "${command[@]}" --- "${command[@]}" 127.0.0.1 &&
    printed '^50 iters' && ! grep -q 'invalid data' /var/tmp/server
}

check_perftest() {
  local name command
  for name in ib_write_bw ib_read_lat ib_send_bw; do
    command=("$name" -d rxe0 -x 1 -n 100 -s 8192 -F)
    both_ends listens_on_tcp "${command[@]}" --- "${command[@]}" 127.0.0.1 &&
      printed '^ *8192 +100 ' || return
  done
}

check_rping() {
  both_ends listens_on_rdma rping -s -a 192.0.2.1 -C 20 -V --- rping -c -a 192.0.2.1 -C 20 -V -v &&
    printed 'ping data: rdma-ping-19:' && ! printed mismatch
}

# Runs a server and a client alone, and then under the preload. Each pair must succeed, and print the
# same but for its figures.
#   same_with_the_preload READY SERVER... --- CLIENT...
same_with_the_preload() {
  local ready=$1 server=() library id
  shift
  while [[ $1 != --- ]]; do server+=("$1") && shift; done
  shift
  for library in "" "$preload"; do
    timeout 200 env LD_PRELOAD="$library" "${server[@]}" >/var/tmp/server 2>&1 &
    id=$!
    until "$ready"; do kill -0 "$id" && sleep 0.2 || return; done
    shown env LD_PRELOAD="$library" "$@" || kill "$id"
    wait "$id" || { cat /var/tmp/server; return 1; }
    sed -E 's/0x[0-9a-f]+|[0-9.]+/N/g; s/\s+/ /g' /var/tmp/{server,output} >"/var/tmp/words${library:+-preloaded}"
  done
  diff /var/tmp/words{,-preloaded}
}

check_perftest_with_and_without_the_preload() {
  local command
  for command in 'ib_write_bw -s 8192' 'ib_read_bw -s 8192 -q 4 --mr_per_qp' 'ib_write_lat -s 64' 'ib_send_bw -s 8192' ib_atomic_bw; do
    read -ra command <<<"$command -d rxe0 -x 1 -n 100 -F"
    same_with_the_preload listens_on_tcp "${command[@]}" --- "${command[@]}" 127.0.0.1 || return
  done
}

# rcopy's server never ends, and registers its buffers anew for each connection.
check_rsockets() {
  local name id round options=(-T v -S 65536 -C 4 -I 4)
  for name in rstream riostream; do
    same_with_the_preload listens_on_rdma "$name" "${options[@]}" --- "$name" -s 192.0.2.1 "${options[@]}" &&
      printed '^custom ' && ! printed 'verification failed' || return
  done
  LD_PRELOAD=$preload rcopy >/var/tmp/server 2>&1 &
  id=$!
  until listens_on_rdma; do kill -0 "$id" && sleep 0.2 || return; done
  for round in 1 2 3 4; do
    head -c 700001 /dev/urandom >/var/tmp/data
    shown env LD_PRELOAD="$preload" rcopy /var/tmp/data "192.0.2.1:/var/tmp/copy-$round" || break
    cmp /var/tmp/{data,"copy-$round"} || break
  done
  kill "$id"
  cmp /var/tmp/{data,copy-4} && ! grep pinwatch /var/tmp/server
}

check_pyverbs() {
  shown "${traced[@]}" /usr/bin/python3 -B "$here/with_pyverbs.py" &&
    printed '6 messages arrived, under 3 keys' && printed ' 3 invalidations \(3 unmapped'
}

check_rdma_core_tests_of_regions() { /usr/bin/python3 -B "$here/rdma_core_suite.py" "$preload" test_mr test_pd test_shared_pd; }
check_rdma_core_tests() { /usr/bin/python3 -B "$here/rdma_core_suite.py" "$preload"; }

generated() { /usr/bin/python3 -B "$here/../generated/compare.py" tests/generated-on-soft-roce "$preload" "$@"; }
check_generated_programs() { generated 5 80; }
check_generated_programs_with_fork_protection() { RDMAV_FORK_SAFE=1 generated 5 60; }

check_use_after_unmap() {
  local line
  line=$(grep -n 'the guilty line' "$here/use_after_unmap.cpp")
  shown tests/use-after-unmap && printed 'write: success' &&
    shown "${traced[@]}" tests/use-after-unmap && printed 'write: remote access error' &&
    printed "use_after_unmap.cpp:${line%%:*}\$"
}

# Whether a finding's stack with this label begins at the line that has the mark.
names_line() {
  local line
  line=$(grep -n "the $2 line" "$here/buggy_verbs.cpp")
  grep -A1 "^  $1 at:" /var/tmp/output | grep -q "buggy_verbs.cpp:${line%%:*}\$"
}

check_findings() {
  local checked=(bin/pinwatch run --check-keys --error-exitcode 9 --) bug
  for bug in stale_send stale_receive stale_send_wr stale_send_wr_list; do
    shown "${checked[@]}" tests/buggy-verbs "$bug"
    (($? == 9)) && printed 'error: a work request used lkey' && names_line posted "$bug" &&
      names_line released unmapping && names_line registered registering || return
  done
  for bug in other_half other_half_wr; do
    shown "${checked[@]}" tests/buggy-verbs "$bug" && printed 'notice: memory was unmapped' && ! printed 'error:' || return
  done
  shown "${checked[@]}" tests/buggy-verbs leak && printed 'warning: 1 registration was never' &&
    names_line registered registering &&
    shown bin/pinwatch run --protect report -- tests/buggy-verbs repeat &&
    printed 'warning: the same buffers were registered again 19 times' && names_line registered registering &&
    shown "${traced[@]}" tests/buggy-verbs repeat && ! printed 'warning:' &&
    shown "${checked[@]}" tests/buggy-verbs none && ! printed '(error|warning):'
}

check_doctor() {
  local odp=no
  [[ $flavour == odp ]] && odp=yes
  shown bin/pinwatch doctor && printed 'mode: both' &&
    printed "rxe0 +ODP $odp, implicit ODP no, type 1 windows yes, type 2 windows yes" &&
    printed '^ok +rxe0 +the preload keeps remote buffers pinned' &&
    { [[ $odp == no ]] || printed 'does not fall back'; }
}

# The limit is on the parent of the process's group.
check_no_windows_under_a_cgroups_limit() {
  local top=/sys/fs/cgroup status=0
  doctor_in_group() { (echo 0 >$top/job/step/cgroup.procs && shown bin/pinwatch doctor); }
  mount -t cgroup2 none $top && echo +rdma >$top/cgroup.subtree_control && mkdir -p $top/job/step || return
  doctor_in_group && printed 'keeps remote buffers pinned' && echo 'rxe0 hca_object=100' >$top/job/rdma.max &&
    doctor_in_group && printed 'binds no windows, because the cgroup limits' || status=$?
  rmdir $top/job/step $top/job && umount $top && return "$status"
}

check_late_verbs() {
  shown tests/late-verbs && printed 'two keys' &&
    shown "${traced[@]}" tests/late-verbs && printed 'one key' && ! printed 'was opened' &&
    printed 'oldest in .*libibverbs' && printed 'unversioned in .*libpinwatch-preload'
}

check_warning_when_blind() {
  local warning='device was opened, and no registration was seen'
  shown "${traced[@]}" tests/host lib/libdeep-verbs.so && ! printed "$warning" &&
    shown env HOST_DEEPBIND=1 "${traced[@]}" tests/host lib/libdeep-verbs.so && printed "$warning" &&
    shown "${traced[@]}" ibv_devinfo && printed "$warning"
}

check_preload_beside_jemalloc() {
  unskipped env LD_PRELOAD="$preload:libjemalloc.so.2" tests/preload-test --gtest_filter='-*Each*' &&
    unskipped env LD_PRELOAD="libjemalloc.so.2:$preload" tests/preload-test --gtest_filter='-*Each*'
}

check_preload_settings() {
  local suite option variable
  while read -r suite option variable; do
    unskipped bin/pinwatch run "$option" -- tests/modes-test --gtest_filter="$suite.*" &&
      unskipped env "$variable" LD_PRELOAD="$preload" tests/modes-test --gtest_filter="$suite.*" || return
  done <<'END'
Report --protect=report PINWATCH_PROTECT=report
Odp --protect=odp PINWATCH_PROTECT=odp
Linger --linger PINWATCH_LINGER=1
Limit --max-pinned=16K PINWATCH_MAX_PINNED=16384
END
}

# The commands of the manual's walk-throughs.
check_walk_throughs() {
  shown examples/transport && printed '^18 hits, 8 misses, 3 invalidations, 0 wrong' || return
  shown bin/pinwatch run --sanitize --error-exitcode 9 -- examples/stale-demo plain
  (($? == 9)) && printed 'error: a work request used lkey .* after its memory was unmapped, 2 times' &&
    shown bin/pinwatch run --sanitize --error-exitcode 9 -- examples/stale-demo pinwatch
}

check_verbs_example() { shown examples/verbs-cache && printed '12 messages, 3 registrations, 0 wrong'; }

# shellcheck source=tests/guest/mpi.sh
source "$here/mpi.sh"

# Each of two ranks has four buffers, and uses each for two messages. So the middleware's cache was hit
# if it registered fewer than 16 times. As a rule it does 8 times, and pinwatch invalidates 8 entries.
counters_are_right() {
  /usr/bin/python3 - "$@" <<'END'
import json, sys
kinds = [hit["kind"] for name in sys.argv[2:] for event in map(json.loads, open(name))
         if event["type"] == "invalidation" and (hit := event["registration"])
         and 1 << 20 <= int(hit["end"], 16) - int(hit["start"], 16) <= (1 << 20) + 8192]
print(kinds)
sys.exit(not (8 <= kinds.count("verbs") < 16 and kinds.count(sys.argv[1]) >= 4))
END
}

open_mpi() {
  local adapter=$1
  shift
  rm -f /var/tmp/rank-*
  shown "${mpirun[@]}" "$@" tests/mpi-churn raw && printed '^[1-8] of 8 messages were wrong' &&
    shown bin/pinwatch run --json /var/tmp/trace -- "${mpirun[@]}" "$@" tests/mpi-churn free &&
    printed '^0 of 8' && printed 'found right: ([4-9]|[1-9][0-9]+)$' && counters_are_right "$adapter" /var/tmp/trace &&
    shown "${mpirun[@]}" "$@" -x LD_PRELOAD="$preload" -x PINWATCH_TRACE=/var/tmp/rank-%r tests/mpi-churn raw &&
    printed '^0 of 8' && counters_are_right "$adapter" /var/tmp/rank-{0,1} &&
    shown "${mpirun[@]}" "$@" bin/pinwatch run --quiet --check-keys --error-exitcode 9 --json /var/tmp/checked-%r \
      -- tests/mpi-churn raw && printed '^0 of 8' &&
    shown bin/pinwatch report --error-exitcode 9 /var/tmp/checked-{0,1} && printed 'rank 0:|ranks 0-1:' && printed 'rank 1:|ranks 0-1:' &&
    # Over libfabric the ranks register at different lines, so they share no finding.
    { [[ $adapter != ucx ]] || printed 'notice: .* in 2 processes'; }
}

check_open_mpi_over_ucx() { open_mpi ucx "${over_ucx[@]}"; }
check_open_mpi_over_libfabric() { open_mpi libfabric "${over_libfabric[@]}"; }

check_netpipe_over_libfabric() { netpipe "${over_libfabric[@]}" -x FI_MR_CACHE_MAX_COUNT=0; }
# This UCX has no UCX_RCACHE_ENABLE, and turns fork protection on by itself.
check_netpipe_over_ucx() { netpipe "${over_ucx[@]}" -x UCX_RNDV_THRESH=32k -x UCX_IB_REG_METHODS=direct -x UCX_IB_FORK_INIT=n; }

planted=$here/../sanitizer
sanitized=(bin/pinwatch run --sanitize --error-exitcode 9 --)
has_its_marks() { /usr/bin/python3 -B "$planted/marks.py" bin/pinwatch "$planted/$1" "${@:2}"; }

# A correct job prints its own one line, and the tool's summary.
is_silent() { shown "$@" && printed '^finished' && printed 'summary: [1-9]' && (($(wc -l </var/tmp/output) == 2)); }

check_sanitizer_on_verbs() {
  has_its_marks verbs_bugs.cpp tests/verbs-bugs && has_its_marks cached_bugs.cpp tests/cached-bugs verbs
}

check_sanitizer_on_perftest_and_rping() {
  local traced=("${sanitized[@]}") command
  check_rping && check_perftest && check_rc_pingpong || return
  for command in 'ib_send_bw --use-srq -q 2' 'ib_write_bw --use_old_post_send -l 4' 'ib_send_lat -c UD' ib_atomic_bw; do
    read -ra command <<<"$command -d rxe0 -x 1 -n 100 -F"
    [[ ${command[0]} == ib_atomic_bw ]] || command+=(-s 1024)
    both_ends listens_on_tcp "${command[@]}" --- "${command[@]}" 127.0.0.1 || return
  done
}

sanitizer_on_mpi() {
  has_its_marks mpi_bugs.c "${mpirun[@]}" "$@" tests/mpi-bugs early &&
    is_silent "${mpirun[@]}" "$@" "${sanitized[@]}" tests/mpi-bugs
}
check_sanitizer_on_mpi_over_ucx() { sanitizer_on_mpi "${over_ucx[@]}"; }
check_sanitizer_on_mpi_over_libfabric() { sanitizer_on_mpi "${over_libfabric[@]}"; }

check_sanitizer_on_one_sided_mpi() {
  has_its_marks one_sided_bugs.c "${one_sided_by_ucx[@]}" "${over_ucx[@]}" tests/one-sided-bugs early
}

check_failed_registrations() {
  local status=0
  # shellcheck disable=SC2016
  shown setpriv --bounding-set -ipc_lock sh -c 'ulimit -l 2048; exec "$@"' - "${traced[@]}" ib_write_bw -d rxe0 -x 1 -s 2M -F &
  until listens_on_tcp; do kill -0 $! && sleep 0.2 || return; done
  timeout 60 ib_write_bw -d rxe0 -x 1 -s 2M -F 127.0.0.1
  wait $! || status=$?
  ((status != 0)) && printed 'warning: a registration of 4 MiB' && printed ' 2 MiB'
}

check_advice_on_a_cache_that_is_off() {
  shown bin/pinwatch run --quiet --protect report -- "${mpirun[@]}" "${over_libfabric[@]}" -x FI_MR_CACHE_MAX_COUNT=0 \
    /usr/bin/NPopenmpi -l 262144 -u 262144 -n 10 -p 0 -o /var/tmp/netpipe &&
    printed 'cache of libfabric is off, because of FI_MR_CACHE_MAX_COUNT'
}

has_no_warning() { printed "$1" && ! printed 'pinwatch: (error|warning)'; }

qperf_listens() { ss -ltn | grep -q :19765; }

# The processes of its server crash as they disconnect, also without pinwatch. That is no leak.
check_no_warning_on_qperf() {
  local flags
  for flags in --quiet --sanitize; do
    local traced=(bin/pinwatch run "$flags" --error-exitcode 9 --)
    both_ends qperf_listens qperf --- qperf 192.0.2.1 -cm1 -t 1 rc_bw rc_lat rc_rdma_write_bw rc_rdma_read_lat quit &&
      cat /var/tmp/server >>/var/tmp/output && has_no_warning rc_rdma_read_lat || return
  done
}

# no_warning_on_mpi OUTPUT PROGRAM...: in /var/tmp, over both transports, with and without the sanitizer.
no_warning_on_mpi() (
  tool=$PWD/bin/pinwatch
  cd /var/tmp || exit
  for flags in --quiet --sanitize; do
    shown "$tool" run $flags --error-exitcode 9 -- "${mpirun[@]}" "${over_ucx[@]}" "${@:2}" && has_no_warning "$1" &&
      shown "$tool" run $flags --error-exitcode 9 -- "${mpirun[@]}" "${over_libfabric[@]}" "${@:2}" && has_no_warning "$1" || exit
  done
)

check_no_warning_on_lammps() { no_warning_on_mpi 'Total wall time' lmp -log none -in "$here/melt.lammps"; }

check_no_warning_on_hpcc() {
  sed -E 's/^[0-9]+( +Ns)$/256\1/; s/^[0-9]+( +Ps)$/1\1/' /usr/share/doc/hpcc/examples/_hpccinf.txt >/var/tmp/hpccinf.txt &&
    no_warning_on_mpi 'summary: [1-9]' hpcc && (($(grep -c '^Success=1' /var/tmp/hpccoutf.txt) == 4))
}

check_sanitizer_on_mpi_for_python() {
  is_silent "${sanitized[@]}" "${mpirun[@]}" "${over_ucx[@]}" /usr/bin/python3 -B "$planted/with_mpi4py.py" &&
    is_silent "${sanitized[@]}" "${mpirun[@]}" "${over_libfabric[@]}" /usr/bin/python3 -B "$planted/with_mpi4py.py"
}
