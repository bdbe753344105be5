"""Breaks one invariant at a time in a copy of the source, and expects a test to notice.

A test notices only if it passes on the unchanged source, and fails with the change.

Usage: mutants.py WORK_FOLDER [WORD]    With a word, only the invariants that contain it are broken.
"""
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

TOP = Path(__file__).resolve().parents[2]

# The invariant, the file, its text, what replaces that text, and a pattern for the tests, of which one must fail.
MUTANTS = [
    ("A hook invalidates the watches before it makes its call", "notifier/hooked_call.cpp",
     "shown_ |= registry.post(change);\n  posted_ = true;", "(void)change;\n  posted_ = true;", "matrix.glibc.linked"),
    ("A hit waits for a delivery that has begun", "notifier/source.cpp",
     "slow_path.raise(SlowPathFlags::kDelivering);", "", "FakeSource"),
    ("A raw unmap makes every later hit probe", "notifier/mode.cpp",
     "    slow_path.raise(SlowPathFlags::kAlwaysProbe);", "", "^Modes"),
    ("A hit waits for a delivery that is for its pages", "notifier/userfaultfd/source.cpp",
     "type != UFFD_EVENT_REMOVE) ||", "type != UFFD_EVENT_REMOVE) &&", "^HeldUpReader"),
    ("A window's key ends with its registration", "adapters/verbs/backing.cpp",
     "window.window != nullptr ? grants::unbind(window) : 0", "0", "^adapters.windows"),
    ("A window has only the bytes that were asked for", "adapters/verbs/backing.cpp",
     "request.length),\n                           request.access & kRemote", "request.length).pages(), request.access & kRemote", "^adapters.windows"),
    ("A window's key stays in quarantine after the window is closed", "grants/binder.cpp", "    quarantine_.add(window.key);\n    if (pair_", "    if (pair_", "^adapters.windows"),
    ("Open MPI's cache is checked before each lookup", "adapters/open_mpi.cpp", "    divert_through<LookUp>(made->look_up);\n",
     "    if (name == nullptr) divert_through<LookUp>(made->look_up);\n", "^adapters.open_mpi"),
    ("A region in a lease slot is not deregistered", "cache/reclaim/reclaimer.cpp",
     "leases_.in_slot(region) ? Stage::kRetiredInSlot : Stage::kUnleased", "Stage::kUnleased", "FenceFreeHit|^Reclaim"),
    ("A hit off the fast path marks its region", "cache/hit.cpp", "  leases_.mark(*region);\n", "", "^InFlight|^Reclaim"),
    ("A scan sends the next hit off the fast path", "cache/leases/leases.cpp", "  slow_path.next_epoch();\n", "", "^InFlight"),
    ("A site is diverted again once a patcher has restored it", "hooks/glibc.cpp",
     "  if (is_over) divert_all();\n", "", "Patchers"),
    ("The hooks are not trusted while a patcher writes", "hooks/glibc.cpp", "  notifier::suspend_hooks();\n", "", "Patchers"),
    ("The hooks are trusted only after a test call", "hooks/glibc.cpp", "&& !test_calls_arrive()", "&& !test_calls_arrive() && false", "Patchers"),
    ("A libc that comes later gets the hooks", "hooks/glibc.cpp", "  divert_libc(*object, writer);\n", "", "Routes"),
    ("A hooked call does not wait for the reader thread", "notifier/userfaultfd/pause.cpp", "    remove_from_source(part);\n", "", "^HookedCalls"),
    ("A heap is registered as it grows", "hooks/calls.cpp", "    notifier::join_new_mapping(added);\n", "", "^WholeMappings"),
    ("A remembered mapping is forgotten when the kernel reports its end", "notifier/registry.cpp",
     "is_the_kernels && change.ends_mapping()", "false", "^KnownMappings"),
    ("A remembered mapping is forgotten when a hook sees its address come back", "notifier/hooked_call.cpp",
     "  if (!hooks_wanted()) return;\n  registry.forget_mapping(pages);", "  if (!hooks_wanted()) return;", "^KnownMappings"),
    ("The newest mapping is trusted only until the next change", "notifier/registry.cpp",
     " || changes_at_newest_ != mapping_changes()", "", "^KnownMappings"),
    ("A region whose pages changed during the miss is not cached", "cache/region.cpp",
     "  uint64_t label = access;", "  leave_unarmed();\n  uint64_t label = access;", "^Lookup"),
    ("Only whole mappings are registered with userfaultfd", "notifier/userfaultfd/whole_mappings.cpp",
     "add_to_source(memory.mappings)", "add_to_source(pages)", "^WholeMappings"),
    ("Nothing stays registered when the reader ends", "notifier/userfaultfd/source.cpp",
     "while (unregister_all()) {", "while (false) {", "^Footprint"),
    ("A mapping that moves during the last close is unregistered too", "notifier/userfaultfd/source.cpp",
     "if (change.cause != PINWATCH_MOVED) return;", "if (change.cause != PINWATCH_MOVED || !whole_mappings::in_use()) return;", "^Footprint"),
    ("An mremap in pieces keeps to the program's own boundaries", "base/linux/mappings.cpp",
     "if (first.value_or(kind) != kind) return false;", "", "WrittenApart"),
    ("A file is not watched unless the hooks see truncations", "notifier/notifier.cpp",
     "memory.file_backed && !mode().watches_files", "false", "^Modes"),
    ("Without the hooks a lease on a file is still shared", "cache/miss/planner.cpp",
     "memory.file_backed && !notifier::mode().watches_files", "false", "^Modes"),
    ("Shared memory stays pinned only while it is leased", "cache/miss/planner.cpp",
     "if (!memory.others_can_discard) return false;", "if (!memory.file_backed) return false;", "matrix.glibc.linked"),
    ("A lease inside an uncached region does not keep it indexed", "cache/region.h",
     "(kind != PINWATCH_KIND_UNCACHED && buffer_.empty()) || is_kept_by(bytes)", "!bytes.empty()", "SharedPool"),
    ("A fork finds no idle private region", "cache/housekeeping.cpp",
     "fork_pins::is_forking() && !has_manual_progress()", "false", "^BeforeFork"),
    ("A fork beside a region that is wider than its lease finds no fastbins", "cache/housekeeping.cpp",
     "!region.is_wider_than_leased && ", "", "^BeforeFork"),
    ("No two live registrations of the preload share a key", "cache/api.cpp",
     "!region_of(lease)->is_taken.exchange(true)", "lease.region != nullptr", "^adapters.verbs$"),
    ("A background request on unwatched memory is registered when it is read", "cache/engines/job.cpp",
     "if (result != 0 || !valid())", "if (result != 0 && result != -EOPNOTSUPP)", "^BackgroundOnUnwatched"),
    ("The epoch outlasts 2^32 misses", "runtime/slow_path.h", "kOneEpoch = 1 << 16", "kOneEpoch = uint64_t{1} << 32", "^Epoch"),
    ("The regions in a huge page go with the one that counts it", "cache/reclaim/reclaimer.cpp",
     "      if (region.huge_pages.bytes != 0) pass_huge_pages_on(region);\n", "", "^HugePageLimits"),
    ("The cache with the most idle bytes gives way to the pin budget", "cache/reclaim/reclaimer.cpp",
     "if (worker::is_held_up()) {", "if (true) {", "^PinBudget"),
    ("A plain acquire gets no region that lacks domain 0", "cache/region.cpp",
     "(access & PINWATCH_LOCAL_WRITE) | lack", "(access & PINWATCH_LOCAL_WRITE) | (lack & 0)", "^Domains"),
    ("A failure on one domain takes back the new keys of the others", "cache/miss/keys.cpp",
     "for_each_domain(set & ~left,", "for_each_domain(0,", "FailedRequests|^Domains"),
    ("A background request is watched from its start", "cache/engines/background.cpp", "  job->watch();\n", "", "^Background"),
    ("A fence tries again the refused keys that no region has", "cache/housekeeping.cpp",
     "keys.retry_refused()", "(static_cast<void>(keys), 0)", "^RefusedKeys"),
    ("A blocking call registers when all threads are held up", "cache/engines/background.cpp",
     "job.waiting != 0 && job.running == 0", "false", "^Background"),
    ("Transports: an owned region serves nobody once only parts of it are leased", "cache/hit.cpp",
     "!is_part && --region.owners == 0", "!is_part && --region.owners == 0 && false", "^WhileLeased"),
    ("Transports: a cached region does not take the place of an owned one", "cache/reclaim/reclaimer.cpp", "!other.is_owned() && ", "", "^WhileLeased"),
    ("Transports: with manual progress the worker thread calls no backend", "cache/reclaim/reclaimer.cpp",
     "|| !worker::is_this_thread()", "|| true", "^ManualProgress"),
    ("Transports: nor does another cache's miss", "runtime/pin_budget.cpp", "task.accepts_this_thread()", "true", "^ManualProgress"),
    ("An rkey in quarantine is not used again", "cache/domains/fresh_keys.cpp",
     "region.rkey == 0 || !quarantine_.holds(region.rkey)", "true", "Quarantine"),
    ("Unmapping a grant's memory revokes it", "grants/issue.cpp",
     "static_cast<Stack*>(Watch::owner())->push(*this);", "", "Grants"),
    ("The preload revokes a key only when all its memory is gone", "adapters/guard.cpp",
     " && present_.empty();", ";", "adapters.verbs"),
    ("GPU: a hit asks the driver", "notifier/gpu/source.cpp",
     "driver::identity_at(part.start) != identity", "false", "^gpu.fake"),
    ("GPU: no key is revoked for a later buffer at its address", "notifier/gpu/buffers.cpp",
     "    own.certain &= !watch.outlived_a_buffer_;\n", "", "^gpu.fake"),
    ("GPU: a hit under the lock asks the driver first", "cache/hit.cpp",
     "notifier::gpu::check(request.bytes);", "notifier::gpu::check({});", "^gpu.fake"),
    ("GPU: a free waits for the deregistration", "notifier/gpu/calls.cpp",
     "    pin_budget::wait_for_deregistrations();\n", "", "^gpu.fake"),
    ("A transfer that has completed is no error", "adapters/sanitizer/transfers.cpp",
     "request.is_still_held == nullptr || request.is_still_held(*transfer)", "true", "^sanitizer"),
    ("Shared memory is never filled with the pattern", "adapters/sanitizer/quarantine.cpp",
     "!memory.is_anonymous() || memory.shared", "!memory.all_mapped", "^sanitizer"),
    ("A hook does not allocate", "hooks/calls.cpp",
     "  hooked.expect(pages, PINWATCH_UNMAPPED);", "  static void* volatile kept;\n  kept = operator new(sizeof(kept));\n  hooked.expect(pages, PINWATCH_UNMAPPED);", "^Events"),
    ("A hook does not take a cache's lock", "cache/reclaim/reclaimer.cpp", "void Reclaimer::note_invalid(Region& region) {",
     "void Reclaimer::note_invalid(Region& region) {\n  if (records_.lock_.try_lock_for(0)) records_.lock_.unlock();", "^Reclaim"),
    ("A cache's lock comes before the registry's", "cache/housekeeping.cpp",
     "Cache::stats() {\n  notifier::wait_for_events();",
     "Cache::stats() {\n  notifier::EventLock events;\n  const std::lock_guard first(events);", "^Lookup"),
]


def results(work, pattern, *options):
    """Builds, and runs the tests. Returns the names of those that pass and of those that fail."""
    subprocess.run(["cmake", "--build", "--preset", "debug"], cwd=work, check=True, stdout=subprocess.DEVNULL)
    report = work / "results.xml"
    report.unlink(missing_ok=True)
    subprocess.run(["ctest", "--test-dir", "build/debug", "-j2", "-LE", "wide", "--output-junit", report, "-R", pattern, *options],
                   cwd=work, capture_output=True)
    cases = ElementTree.parse(report).findall("testcase") if report.exists() else []
    return [{case.get("name") for case in cases if case.get("status") == status} for status in ("run", "fail")]


def main(work, word=""):
    chosen = [mutant for mutant in MUTANTS if word in mutant[0]]
    if not chosen:
        sys.exit(f"no invariant has the word {word}")
    for invariant, name, old, _, _ in chosen:
        if (TOP / name).read_text().count(old) != 1:
            sys.exit(f"{name} no longer has the text for: {invariant}")
    for name in subprocess.check_output(["git", "ls-files"], cwd=TOP, text=True).splitlines():
        copy = work / name
        if not copy.exists() or copy.read_bytes() != (TOP / name).read_bytes():
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(TOP / name, copy)
    subprocess.run(["cmake", "--preset", "debug", "-DPINWATCH_BUILD_TESTS=ON"], cwd=work, check=True, stdout=subprocess.DEVNULL)
    unchanged = {pattern: results(work, pattern) for pattern in {mutant[-1] for mutant in chosen}}
    unnoticed = 0
    for invariant, name, old, new, pattern in chosen:
        passing, failing = unchanged[pattern]
        if failing or not passing:
            verdict = "TESTS FAIL " if failing else "NO TEST RAN"
        else:
            text = (TOP / name).read_text()
            (work / name).write_text(text.replace(old, new))
            verdict = "noticed    " if passing & results(work, pattern, "--stop-on-failure")[1] else "NOT NOTICED"
            (work / name).write_text(text)
        print(verdict, invariant, flush=True)
        unnoticed += not verdict.startswith("noticed")
    return min(unnoticed, 100)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve(), *sys.argv[2:]))
