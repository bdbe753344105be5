#include "tools/selftest/checks/keys.h"

#include "tools/output/text.h"
#include "tools/selftest/cannot_run.h"
#include "tools/selftest/memory.h"

namespace pinwatch::selftest {
namespace {

// Gives the peer a key for one page, which works, and then ends that key's lease.
struct Exposure {
  const Peer& peer;
  Cache cache;

  uint32_t expose(char* page, uint64_t flags = 0) {
    const Lease lease = cache.acquire(std::span(page, kPage), peer.access, Cache::with(flags));
    const uint32_t key = lease.operator->()->*peer.key;
    peer.must_arrive(page, key);
    return key;
  }

  void must_end_by(char* page, const std::function<void()>& lose) {
    const uint32_t key = expose(page);
    lose();
    cache.fence();
    peer.must_be_refused(page, key);
  }
};

void after_munmap(Exposure& exposure, char* page) {
  exposure.must_end_by(page, [&] { munmap(page, kPage); });
}

void after_a_raw_munmap(Exposure& exposure, char* page) {
  if ((pinwatch_features() & (PINWATCH_HAS_HOOKS | PINWATCH_HAS_KERNEL)) == PINWATCH_HAS_HOOKS) {
    throw CannotRun("the hooks alone do not see a raw system call");
  }
  exposure.must_end_by(page, [&] { raw_munmap(page, kPage); });
}

void after_a_new_mapping_on_top(Exposure& exposure, char* page) {
  exposure.must_end_by(page, [&] { map(page, kPage, kAnonymous | MAP_FIXED); });
}

void after_a_discard(Exposure& exposure, char* page) {
  exposure.must_end_by(page, [&] { madvise(page, kPage, MADV_DONTNEED); });
}

void after_free(Exposure& exposure, char* /*page*/) {
  constexpr size_t kAlwaysUnmapped = 40 * kMiB;  // by glibc
  void* const block = std::malloc(kAlwaysUnmapped);
  must(block != nullptr, "malloc");
  char* const inside = pointer_to<char>(round_up(address_of(block), kPage));
  exposure.must_end_by(inside, [&] {
    std::free(block);
    if (is_mapped(inside)) throw CannotRun("this allocator keeps the pages of a freed block");
  });
}

void after_a_flush(Exposure& exposure, char* page) {
  const uint32_t key = exposure.expose(page);
  exposure.cache.flush();
  exposure.peer.must_be_refused(page, key);
}

void after_the_release_of_an_owned_region(Exposure& exposure, char* page) {
  exposure.peer.must_be_refused(page, exposure.expose(page, PINWATCH_WHILE_LEASED));
}

}  // namespace

void Peer::must_arrive(char* target, uint32_t with) const {
  static int writes = 0;
  const std::string bytes = "write " + std::to_string(++writes);
  require(write(target, with, bytes), "a key that should work was refused");
  require(bytes == std::string_view(target, bytes.size()),
          "a write reported success, and its bytes did not arrive");
}

void Peer::must_be_refused(char* target, uint32_t with) const {
  require(!write(target, with, "too late"), "the old key still works");
}

Result check_keys(const Peer& peer, const std::function<Cache()>& open_cache) {
  using Case = std::pair<const char*, void (*)(Exposure&, char*)>;
  std::vector<Result> cases;
  // The raw call comes last, because it makes each later hit of the process probe.
  for (const Case& each :
       {Case("munmap", after_munmap), Case("mmap_fixed", after_a_new_mapping_on_top),
        Case("madv_dontneed", after_a_discard), Case("free", after_free),
        Case("flush", after_a_flush), Case("while_leased", after_the_release_of_an_owned_region),
        Case("raw_munmap", after_a_raw_munmap)}) {
    cases.push_back(attempt(each.first, [&] {
      const Pages page(1);
      Exposure exposure{peer, open_cache()};
      each.second(exposure, page.at());
      return Result();
    }));
  }
  return sum_up(cases, "a key that had worked was refused after its end, in " +
                           tool::counted(count(cases, Verdict::kPassed), "case"));
}

}  // namespace pinwatch::selftest
