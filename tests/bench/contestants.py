"""Who takes part, and how each is started."""

import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path


@dataclass(frozen=True)
class Contestant:
    name: str
    command: tuple[str, ...]
    environment: Mapping[str, str] = field(default_factory=dict)

    def having(self, variables: Mapping[str, str]) -> "Contestant":
        return replace(self, environment={**self.environment, **variables})


def output_of(*command: str) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def short(version: str) -> str:
    return ".".join(version.split(".")[:2])


def conda_version(conda: Path, package: str) -> str:
    return short(next(conda.glob(f"conda-meta/{package}-[0-9]*.json")).name.split("-")[1])


class Field:
    """pinwatch runs from a copy that is installed under `prefix`."""

    def __init__(self, build: Path, prefix: Path, conda: Path | None) -> None:
        output_of("cmake", "--install", str(build), "--prefix", str(prefix))
        self.preload = next(prefix.rglob("libpinwatch-preload.so"))
        installed = {"LD_LIBRARY_PATH": str(self.preload.parent)}
        tests = build / "tests"
        library = str(next(build.glob("lib*/libbench-pinwatch.so")))
        self.pinwatch = {
            loading: Contestant("pinwatch", (str(tests / host), library), installed)
            for loading, host in (("linked", "host-linked"), ("dlopen", "host"), ("indirect", "bench/bench-indirect"))
        }
        verbs = (str(tests / "bench/bench-verbs"),)
        self.pinwatch["preloaded"] = Contestant("pinwatch", verbs, {"LD_PRELOAD": str(self.preload)})
        windows = (str(tests / "bench/bench-windows"),)
        self.pinwatch["windows"] = replace(self.pinwatch["preloaded"], command=windows)
        self.controls = {"register_remote": Contestant("no cache", verbs),
                         "window": Contestant("no cache", windows, {"BENCH_BINDS_ITSELF": "1"})}
        self.build, self.folder = build, prefix
        self.messages = Contestant("messages", (str(tests / "bench/bench-messages"),), installed)
        self.none = Contestant("no cache", (str(tests / "bench/bench-none"),))

        def debian_version(package: str) -> str:
            return short(output_of("pkg-config", "--modversion", package))

        self.peers = [Contestant(f"UCX {debian_version('ucx-ucs')}", (str(tests / "bench/bench-ucx"),))]
        fabrics: dict[str, dict[str, str]] = {debian_version("libfabric"): {}}
        if conda is not None:
            self.peers.append(Contestant(f"UCX {conda_version(conda, 'ucx')}", (str(tests / "bench/bench-ucx-conda"),)))
            fabrics[conda_version(conda, "libfabric1")] = {"LD_LIBRARY_PATH": str(conda / "lib")}
        settings = {"FI_MR_CACHE_MAX_COUNT": str(2**30), "FI_MR_CACHE_MAX_SIZE": str(2**60)}
        self.peers += [
            Contestant(f"libfabric {version} {monitor}", (str(tests / "bench/bench-libfabric"),),
                       {**settings, **where, "FI_MR_CACHE_MONITOR": monitor})
            for version, where in fabrics.items()
            for monitor in ("memhooks", "userfaultfd")
        ]
