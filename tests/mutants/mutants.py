"""Breaks one invariant at a time in a copy of the source, and expects a test to notice.

Usage: mutants.py WORK_FOLDER [WORD]    With a word, only the invariants that contain it are broken.
"""
import shutil
import subprocess
import sys
from pathlib import Path

TOP = Path(__file__).resolve().parents[2]

# The invariant, the file, its text, what replaces that text, and the tests that must not all pass.
MUTANTS = [
    ("A hook invalidates the watches before it makes its call", "notifier/hooked_call.cpp",
     "shown_ |= process.registry.post(change);\n  posted_ = true;", "(void)change;\n  posted_ = true;", "matrix.glibc.linked"),
    ("A hit waits for a delivery that has begun", "notifier/running_sources.cpp",
     "slow_path.raise(SlowPathFlags::kDelivering);", "", "FakeSource"),
    ("A hit after glibc's free probes", "notifier/notifier.cpp",
     "mode().always_probes || Registry::needs_revalidation(watch, part)", "mode().always_probes", "^Modes"),
    ("A raw unmap makes every later hit probe", "notifier/start.cpp",
     "    slow_path.raise(SlowPathFlags::kAlwaysProbe);", "", "^Modes"),
    ("A region in a lease slot is not deregistered", "cache/retire.cpp",
     "if (take(&Leases::in_slot)) return true;", "reclaimer_.take_retired(batch, [](const Region&) { return false; });", "FenceFreeHit|^Reclaim"),
    ("A hit off the fast path marks its region", "cache/lookup.cpp", "  leases_.mark(*region);\n", "", "^InFlight|^Reclaim"),
    ("A scan sends the next hit off the fast path", "cache/leases.cpp", "    slow_path.next_epoch();\n", "", "^InFlight"),
    ("Only an arena's first heap is never unmapped", "notifier/glibc_heaps.cpp",
     "if (!is_first_heap(heap, block)) return {};", "(void)is_first_heap;", "^Modes"),
    ("With the hooks alone, the pages above the highest buffer are invalidated", "notifier/frees.cpp",
     "if (above == 0) {", "if (false) {", "^Heaps"),
    ("With the hooks alone, malloc_trim invalidates freed pages", "notifier/frees.cpp",
     "maybe_free_.first_part(change.range)", "maybe_free_.first_part({})", "^Heaps"),
    ("A remembered mapping is forgotten when the kernel reports its end", "notifier/registered_mappings.h",
     "  void remove(Range pages) {\n    known_.forget(pages);", "  void remove(Range pages) {", "^KnownMappings"),
    ("Pages that are left unregistered are not remembered", "notifier/upkeep.cpp",
     "  record->known().forget(pages);\n", "", "^Purging"),
    ("A region whose pages changed during the miss is not cached", "cache/miss.cpp",
     "!region.publish_for_hits()", "(region.leave_unarmed(), !region.publish_for_hits())", "^Lookup"),
    ("Only whole mappings are registered with userfaultfd", "notifier/whole_mappings.cpp",
     "without_growing_end(memory, pages, is_optional);", "pages;\n  (void)without_growing_end, (void)is_optional;", "^WholeMappings"),
    ("A file is not cached unless the hooks see truncations", "notifier/notifier.cpp",
     "memory.file_backed && !mode().watches_files", "false", "^Modes"),
    ("The cache with the most idle bytes gives way to the pin budget", "cache/retire.cpp",
     "if (worker::is_held_up()) {", "if (true) {", "^PinBudget"),
    ("A plain acquire gets no region that lacks domain 0", "cache/region.h",
     "(access & PINWATCH_LOCAL_WRITE) | lack", "(access & PINWATCH_LOCAL_WRITE) | (lack & 0)", "^Domains"),
    ("A failure on one domain takes back the new keys of the others", "cache/keys.cpp",
     "for_each_domain(set & ~left,", "for_each_domain(0,", "FailedRequests|^Domains"),
    ("A background request is watched from its start", "cache/background.cpp", "  if (!job->watch()) return -EAGAIN;\n", "", "^Background"),
    ("A fence tries again the refused keys that no region has", "cache/retire.cpp",
     "keys.retry_refused()", "(static_cast<void>(keys), 0)", "^RefusedKeys"),
    ("A blocking call registers when all threads are held up", "cache/background.cpp",
     "job.waiting != 0 && job.running == 0", "false", "^Background"),
    ("An rkey in quarantine is not used again", "cache/fresh_keys.cpp",
     "region.rkey == 0 || !quarantine_.holds(region.rkey)", "true", "Quarantine"),
    ("Unmapping a grant's memory revokes it", "grants/issue.cpp",
     "static_cast<Stack*>(Watch::owner())->push(*this);", "", "Grants"),
    ("The preload revokes a key only when all its memory is gone", "adapters/guard.cpp",
     " && present_.empty();", ";", "adapters.verbs"),
    ("GPU: a buffer stays suspect while a call that may free it is in progress", "notifier/gpu_interception.cpp",
     "state.unnamed_losses.load() == 0;", "true;", "^gpu.fake"),
    ("GPU: a buffer stays suspect while its own free is in progress", "notifier/gpu.cpp",
     " && !process.in_flight.overlaps(suspect->range)", "", "^gpu.fake"),
    ("GPU: a buffer whose free is queued stays suspect", "notifier/gpu_call.cpp",
     "function.effect == kFreesLater) note", "function.effect == kLooksUp) note", "^gpu.fake"),
    ("GPU: a dlopen makes every buffer suspect", "notifier/gpu_interception.cpp",
     "if (!all_are_suspect.load()) suspect_all();", "", "^gpu.fake"),
    ("GPU: rebinding proves nothing if a call can outlast it", "hooks/gpu_rebinding.cpp",
     "(is_rebound && !is_too_late)", "is_rebound || is_too_late", "^gpu.fake"),
    ("GPU: no key is revoked for a later buffer at its address", "notifier/gpu_watches.cpp",
     "    own.certain &= !watch.outlived_a_buffer_;\n", "", "^gpu.fake"),
    ("GPU: a hit under the lock asks the driver first", "cache/lookup.cpp",
     "notifier::gpu::check(request.bytes);", "notifier::gpu::check({});", "^gpu.fake"),
    ("GPU: a free waits for the deregistration", "notifier/gpu_call.cpp",
     "    wait_for_deregistrations();", "    (void)wait_for_deregistrations;", "^gpu.fake"),
    ("A transfer that has completed is no error", "adapters/sanitizer/transfers.cpp",
     "request.is_still_held == nullptr || request.is_still_held(*transfer)", "true", "^sanitizer"),
    ("Shared memory is never filled with the pattern", "adapters/sanitizer/quarantine.cpp",
     "!memory.is_anonymous() || memory.shared", "!memory.all_mapped", "^sanitizer"),
    ("A hook does not allocate", "hooks/calls.cpp",
     "  hooked.expect(pages, PINWATCH_REPLACED);", "  static void* volatile kept;\n  kept = operator new(sizeof(kept));\n  hooked.expect(pages, PINWATCH_REPLACED);", "^Events"),
    ("A hook does not take a cache's lock", "cache/retire.cpp",
     "void Cache::invalidated(Region& region) {", "void Cache::invalidated(Region& region) {\n  if (lock_.try_lock_for(0)) lock_.unlock();", "^Reclaim"),
    ("A cache's lock comes before the registry's", "cache/lookup.cpp",
     "  notifier::wait_for_events();\n  const std::lock_guard guard(lock_);",
     "  notifier::EventLock events;\n  const std::lock_guard first(events);\n  const std::lock_guard guard(lock_);", "^Lookup"),
]


def main(work, word=""):
    def passes(tests):
        subprocess.run(["cmake", "--build", "--preset", "debug"], cwd=work, check=True, stdout=subprocess.DEVNULL)
        return subprocess.run(["ctest", "--test-dir", "build/debug", "-j2", "--no-tests=error", "--stop-on-failure", "-R", tests],
                              cwd=work, capture_output=True).returncode == 0

    for name in subprocess.check_output(["git", "ls-files"], cwd=TOP, text=True).splitlines():
        copy = work / name
        if not copy.exists() or copy.read_bytes() != (TOP / name).read_bytes():
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(TOP / name, copy)
    subprocess.run(["cmake", "--preset", "debug", "-DPINWATCH_BUILD_TESTS=ON"], cwd=work, check=True, stdout=subprocess.DEVNULL)
    chosen = [mutant for mutant in MUTANTS if word in mutant[0]]
    assert passes("|".join(mutant[-1] for mutant in chosen)), "the tests fail with nothing broken"
    unnoticed = 0
    for invariant, name, old, new, tests in chosen:
        text = (TOP / name).read_text()
        assert text.count(old) == 1, f"{name} no longer has the text for: {invariant}"
        (work / name).write_text(text.replace(old, new))
        survived = passes(tests)
        (work / name).write_text(text)
        print("NOT NOTICED" if survived else "noticed    ", invariant, flush=True)
        unnoticed += survived
    return unnoticed


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve(), *sys.argv[2:]))
