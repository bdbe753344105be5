// Under the preload, each copy of libibverbs gets its own calls and only objects that it has made.
// The libraries are those of verbs.h. Each test has a child process to itself.
#include <dlfcn.h>
#include <pinwatch/pinwatch.h>

#include "tests/adapters/copies/verbs.h"
#include "tests/support/memory.h"
#include "tests/support/process.h"

extern "C" {
[[gnu::visibility("default")]] ibv_device** (*offered_at_load)() = nullptr;
}

namespace pinwatch::test {
namespace {

constexpr int kLocal = IBV_ACCESS_LOCAL_WRITE;
constexpr int kRemote = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;

class User {
 public:
  explicit User(const char* path, int flags = RTLD_NOW) : handle_(dlopen(path, flags)) {
    must(handle_ != nullptr, path);
  }

  template <class Result, class... Arguments>
  Result call(const char* name, Arguments... arguments) const {
    return reinterpret_cast<Result (*)(Arguments...)>(dlsym(handle_, name))(arguments...);
  }

  [[nodiscard]] Record& record() const { return *call<Record*>("verbs_record"); }
  [[nodiscard]] size_t count(const char* verb) const { return record().calls.count(verb); }

  [[nodiscard]] ibv_pd* open_domain() const {
    return call<ibv_pd*>("make_domain",
                         call<ibv_context*>("open_device", call<ibv_device**>("list")[0]));
  }
  ibv_mr* reg(ibv_pd* pd, void* page, int access) const {
    return call<ibv_mr*>("reg", pd, page, access);
  }

 private:
  void* handle_;
};

void expect_each_verb_arrives(const User& user) {
  user.record().calls.clear();
  user.call<void>("call_each_verb");
  std::map<std::string, size_t> expected{{"ibv_alloc_pd", 2},
                                         {"ibv_reg_mr", 2},
                                         {"ibv_reg_mr_iova2", 4},
                                         {"ibv_dereg_mr", 6},
                                         {"mlx5dv_devx_umem_dereg", 2}};
  for (const char* verb :
       {"ibv_get_device_list",  "ibv_open_device",         "ibv_rereg_mr",   "ibv_unimport_mr",
        "ibv_reg_mr_iova",      "ibv_reg_mr_ex",           "ibv_reg_buf_mr", "ibv_reg_dmabuf_mr",
        "mlx5dv_devx_umem_reg", "mlx5dv_devx_umem_reg_ex", "ibv_create_cq",  "ibv_resize_cq",
        "ibv_create_srq",       "ibv_destroy_srq",         "ibv_create_qp",  "ibv_modify_qp",
        "ibv_qp_to_qp_ex",      "ibv_destroy_qp",          "ibv_destroy_cq", "ibv_unimport_pd",
        "ibv_dealloc_pd",       "ibv_close_device",        "mlx5dv_init_obj"}) {
    expected[verb] = 1;
  }
  for (const auto& [verb, count] : expected) EXPECT_EQ(user.count(verb.c_str()), count) << verb;
  EXPECT_EQ(user.record().strangers, 0);
}

template <class Body>
void with_each_binding(Body body) {
  for (const int binding : {RTLD_NOW, RTLD_LAZY}) in_child([&] { body(binding); });
}

TEST(BundledVerbs, GetEachCallAndTheSystemsCopyIsNotOpened) {
  with_each_binding([](int binding) {
    expect_each_verb_arrives(User(WHEEL, binding));
    EXPECT_EQ(dlopen("libibverbs.so.1", RTLD_LAZY | RTLD_NOLOAD), nullptr);
  });
}

TEST(BundledVerbs, GetEachCallWhileTheSystemsCopyIsCached) {
  with_each_binding([](int binding) {
    const Pages page(1);
    const User system(PLUGIN, binding);
    const User wheel(WHEEL, binding);
    ibv_pd* pd = system.open_domain();
    for (int round = 0; round < 2; ++round) {
      expect_each_verb_arrives(wheel);
      system.call<int>("dereg", system.reg(pd, page.at(), kLocal));
    }
    EXPECT_EQ(system.count("ibv_reg_mr_iova2"), 1U);
    system.call<void>("call_each_verb");
    EXPECT_EQ(system.count("mlx5dv_devx_umem_dereg"), 2U);
    EXPECT_EQ(system.record().strangers + wheel.record().strangers, 0);
  });
}

TEST(BundledVerbs, GetTailCallsAndThoseThroughAPointer) {
  with_each_binding([](int binding) {
    const Pages page(1);
    const User wheel(WHEEL, binding);
    const User system(PLUGIN, binding);
    ibv_pd* pd = wheel.open_domain();
    wheel.call<int>("dereg", wheel.reg(pd, page.at(), kRemote));
    wheel.call<decltype(&ibv_reg_mr)>("pointer_from_load")(pd, page.at(), 8, kLocal);
    EXPECT_EQ(wheel.count("ibv_reg_mr"), 2U);
    EXPECT_EQ(wheel.record().strangers, 0);
    EXPECT_TRUE(system.record().calls.empty());
  });
}

TEST(BundledVerbs, GetCallsThatComeBeforeAnyLookUp) {
  with_each_binding([](int binding) {
    const User system(PLUGIN, binding);
    const User wheel(WHEEL, binding);
    offered_at_load();
    EXPECT_EQ(wheel.count("ibv_get_device_list"), 1U);
  });
  with_each_binding([](int binding) {
    const User system(PLUGIN, binding);
    setenv("USE_VERBS_AT_LOAD", "1", 1);
    EXPECT_EQ(User(WHEEL, binding).count("ibv_dereg_mr"), 1U);
    EXPECT_TRUE(system.record().calls.empty());
  });
}

TEST(BundledVerbs, KeepTheirCallsWhenTheSystemsCopyBecomesGlobal) {
  in_child([] {
    const User wheel(WHEEL);
    const User system(PLUGIN, RTLD_NOW | RTLD_GLOBAL);
    expect_each_verb_arrives(wheel);
  });
}

TEST(BundledVerbs, GetNoCallIfTheSystemsCopyWasGlobalFirstAsWithoutThePreload) {
  with_each_binding([](int binding) {
    const User system(PLUGIN, RTLD_NOW | RTLD_GLOBAL);
    const User wheel(WHEEL, binding);
    wheel.call<void>("call_each_verb");
    EXPECT_TRUE(wheel.record().calls.empty());
    EXPECT_EQ(system.record().strangers, 0);
  });
}

TEST(BundledVerbs, HaveNoCacheOfTheInterface) {
  in_child([] {
    const User system(PLUGIN);
    const User wheel(WHEEL);
    const auto open = reinterpret_cast<decltype(&pinwatch_cache_open_verbs)>(
        dlsym(RTLD_DEFAULT, "pinwatch_cache_open_verbs"));
    pinwatch_cache* cache = nullptr;
    EXPECT_EQ(open(wheel.open_domain(), nullptr, &cache), -ELIBACC);
    EXPECT_EQ(open(system.open_domain(), nullptr, &cache), 0);
  });
}

TEST(Proxies, AnUnimportedRegionKeepsItsKeyWhichIsNeverServedAgain) {
  for (const int access : {kLocal, kRemote, int{IBV_ACCESS_MW_BIND}}) {
    in_child([&] {
      const Pages page(1);
      const User user(PLUGIN);
      ibv_pd* pd = user.open_domain();
      ibv_mr* region = user.reg(pd, page.at(), access);
      const uint32_t key = region->lkey;
      user.call<void>("unimport", region);
      region = user.reg(pd, page.at(), access);
      EXPECT_NE(region->lkey, key);
      user.call<int>("dereg", region);
      munmap(page.at(), kPage);
      EXPECT_EQ(user.call<int>("end_domain", pd), 0);
      EXPECT_EQ(user.record().keys, std::set{key});
      EXPECT_EQ(user.count("ibv_unimport_mr"), 1U);
      EXPECT_EQ(user.record().strangers, 0);
    });
  }
}

TEST(Proxies, MayBeEndedByAFunctionThatWasFoundFromBehindThePreload) {
  for (const int scope : {RTLD_LOCAL, RTLD_GLOBAL}) {
    for (const char* version : {"IBVERBS_1.1", static_cast<const char*>(nullptr)}) {
      in_child([&] {
        const Pages page(1);
        const User user(PLUGIN, RTLD_NOW | scope);
        ibv_pd* pd = user.open_domain();
        decltype(&ibv_reg_mr) reg = nullptr;
        decltype(&ibv_dereg_mr) dereg = nullptr;
        user.call<void>("look_behind", "ibv_reg_mr", version, &reg);
        user.call<void>("look_behind", "ibv_dereg_mr", version, &dereg);
        dereg(reg(pd, page.at(), 8, kLocal));
        dereg(user.reg(pd, page.at(), kRemote));
        EXPECT_EQ(user.record().strangers, 0);
      });
    }
  }
}

#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)  // they refuse RTLD_DEEPBIND
TEST(Proxies, DoNotReachTheLibraryThroughADeeplyBoundPlugin) {
  with_each_binding([](int binding) {
    const Pages page(1);
    const User user(PLUGIN, binding);
    ibv_pd* pd = user.open_domain();
    ibv_mr* region = user.reg(pd, page.at(), kLocal);
    setenv("USE_VERBS_AT_LOAD", "1", 1);
    const User deep(SECOND_PLUGIN, binding | RTLD_DEEPBIND);
    deep.call<int>("dereg", region);
    deep.call<int>("dereg", deep.reg(pd, page.at(), kRemote));
    // The preload would go on using a connected pair that such a plugin has destroyed.
    Dl_info place{};
    ASSERT_NE(dladdr(deep.call<void*>("destroyer_of_pairs"), &place), 0);
    EXPECT_NE(std::string(place.dli_fname).find("libpinwatch-preload"), std::string::npos);
    EXPECT_EQ(user.record().strangers, 0);
  });
}
#endif

// It runs with wrapper.cpp before the preload, and with it behind.
TEST(Wrapped, TheWrapperSeesEachCallAndTheLibraryOnlyItsOwnRegions) {
  in_child([] {
    const Pages page(1);
    const User user(PLUGIN, RTLD_NOW | RTLD_GLOBAL);
    ibv_pd* pd = user.open_domain();
    for (const int access : {kLocal, kRemote}) {
      user.call<int>("dereg", user.reg(pd, page.at(), access));
      const auto reg =
          reinterpret_cast<decltype(&ibv_reg_mr_iova2)>(dlsym(RTLD_DEFAULT, "ibv_reg_mr_iova2"));
      user.call<int>("dereg", reg(pd, page.at(), 8, address_of(page.at()), 1));
    }
    EXPECT_EQ(*static_cast<int*>(dlsym(RTLD_DEFAULT, "wrapped_calls")), 7);
    EXPECT_EQ(user.call<int>("end_domain", pd), 0);
    EXPECT_TRUE(user.record().keys.empty());
    EXPECT_EQ(user.record().strangers, 0);
  });
}

}  // namespace
}  // namespace pinwatch::test
