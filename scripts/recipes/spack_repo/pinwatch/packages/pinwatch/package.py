"""For Spack 1.0 or later. It builds the main branch of the checkout that this file is in."""
from pathlib import Path
from typing import List

from spack.package import conflicts, depends_on, license, requires, variant, version
from spack_repo.builtin.build_systems.cmake import CMakePackage


class Pinwatch(CMakePackage):
    """A memory registration cache for RDMA and io_uring that does not go stale."""

    git = Path(__file__).resolve().parents[6].as_uri()

    license("MIT")

    version("main", branch="main")

    variant("verbs", default=True, description="The cache over libibverbs, grants and the caching of ibv_reg_mr")
    variant("libfabric", default=True, description="The memory monitor for libfabric")
    variant("liburing", default=True, description="Follow a program's own io_uring buffers")
    variant("libunwind", default=True, description="Take the stacks of a trace with libunwind")
    variant("tool", default=True, description="The pinwatch command")

    depends_on("c", type="build")
    depends_on("cxx", type="build")
    depends_on("cmake@3.20:", type="build")
    depends_on("rdma-core@32:", when="+verbs")
    depends_on("libfabric@1.13:", when="+libfabric")
    depends_on("liburing@2.3:", when="+liburing")
    depends_on("libunwind", when="+libunwind")
    depends_on("cli11@2.1:", when="+tool", type="build")
    depends_on("nlohmann-json@3.9:", when="+tool", type="build")
    depends_on("simdjson@3:", when="+tool")
    depends_on("fmt@7.1:", when="+tool")
    depends_on("elfutils", when="+tool")

    requires("platform=linux")
    conflicts("%gcc@:10")

    def cmake_args(self) -> List[str]:
        return [
            self.define("PINWATCH_REQUIRE_ALL", True),
            # The selftest is built with them.
            self.define("PINWATCH_BUILD_EXAMPLES", self.spec.satisfies("+tool+verbs+liburing")),
            self.define_from_variant("PINWATCH_BUILD_TOOL", "tool"),
            self.define_from_variant("PINWATCH_WITH_VERBS", "verbs"),
            self.define_from_variant("PINWATCH_WITH_FABRIC", "libfabric"),
            self.define_from_variant("PINWATCH_WITH_URING", "liburing"),
            self.define_from_variant("PINWATCH_WITH_UNWIND", "libunwind"),
        ]
