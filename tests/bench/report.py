"""The results as Markdown, as JSON and as a plot."""

import json
import statistics
import subprocess
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path

from goals import judge
from rows import CLIFFS, NONE, OURS, ROWS, Results, Samples


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join("| " + " | ".join(cells) + " |" for cells in (head, ["---"] * len(head), *rows))


def cell(samples: Samples, name: str, unit: float = 1) -> str:
    if name not in samples.turns:
        return ""
    median = samples.median(name) / unit
    return f"{median:,.{1 if median < 100 else 0}f} ±{samples.spread(name):.0%}"


def names_in(results: Results) -> list[str]:
    names = {name for samples in results.times.values() for name in samples.turns}
    return [OURS, NONE, *sorted(names - {OURS, NONE})]


def times_table(results: Results) -> str:
    names = names_in(results)
    return table(["Work, in ns", "Speed over the fastest peer", *names], (
        [ROWS[row].title, f"{1 / samples.against_peers():.2f}×" if samples.fastest_peer() else "",
         *(cell(samples, name) for name in names)] for row, samples in results.times.items()))


def replays_table(results: Results) -> list[str]:
    names = [name for name in names_in(results) if name != NONE]
    rows = [[f"{ROWS[row].title.removeprefix('Replay: ')}: {title}",
             *(f"{statistics.median(samples.counts[name][what]) / unit:,.0f}" if name in samples.turns else "" for name in names)]
            for row, samples in results.times.items() if ROWS[row].replay
            for what, title, unit in (("registrations", "registrations", 1), ("peak_pinned_bytes", "peak pinned KiB", 1024))]
    return [table(["Replay", *names], rows)] if rows else []


def left_out(results: Results) -> list[str]:
    return [f"Left out: {what}: {why}" for what, why in results.left_out.items()]


def headline(results: Results) -> str:
    speeds = results.speeds()
    worst = min(speeds, key=speeds.__getitem__)
    (hits, of_hits), (others, of_others) = results.mean_speed(True), results.mean_speed(False)
    return (f"The geometric mean of pinwatch's speed over that of each row's fastest peer is {of_hits:.2f}× for the {hits} rows of hits, "
            f"and {of_others:.2f}× for the {others} other rows. "
            f'The worst row is "{ROWS[worst].title}", at {speeds[worst]:.2f}×.')


def as_markdown(results: Results) -> str:
    names = list(results.instructions["hit"])
    parts = [
        results.machine,
        headline(results),
        times_table(results),
        *replays_table(results),
        table(["What must not grow", "At that size", "At ten times the size"],
              ([CLIFFS[work], *(f"{figure:,.0f}" for figure in figures)] for work, figures in results.cliffs.items())),
        table(["Work", "Goal", "Measured", "Met"],
              ([one.work, one.goal, one.measured, "yes" if one.met else "**no**"] for one in judge(results))),
        table(["Instructions in a round", *names],
              ([ROWS[row].title, *(f"{counts[name]:,.0f}" if name in counts else "" for name in names)]
               for row, counts in results.instructions.items())),
        table(["pinwatch's system calls in a round", ""],
              ([ROWS[row].title, f"{abs(count):.2f}"] for row, count in results.system_calls.items())),
        table(["Message, in KiB", "Registered each time, µs", "Through pinwatch, µs", "Speed-up"],
              ([f"{size:,}", cell(samples, NONE, 1000), cell(samples, OURS, 1000), f"{samples.ratio(NONE, OURS):.2f}×"]
               for size, samples in results.messages.items())),
        *left_out(results),
    ]
    return "\n\n".join(parts)


def as_json(results: Results) -> str:
    def summary(samples: Samples) -> dict[str, object]:
        return {name: {"median_ns": samples.median(name), "spread": samples.spread(name), "turns_ns": turns,
                       **samples.counts.get(name, {})}
                for name, turns in samples.turns.items()}

    return json.dumps({
        **asdict(results),
        "times": {row: summary(samples) for row, samples in results.times.items()},
        "against_fastest_peer": {row: samples.against_peers() for row, samples in results.times.items()
                                 if samples.fastest_peer()},
        "geometric_mean_speed": {"hits": results.mean_speed(True)[1], "other": results.mean_speed(False)[1]},
        "messages": {size: summary(samples) for size, samples in results.messages.items()},
        "start": summary(results.start),
        "goals": [asdict(verdict) for verdict in judge(results)],
    }, indent=1)


def plot(results: Results, path: Path) -> None:
    """A dot for each median, and the fastest of each family of peers."""
    rows = [(ROWS[row].title, samples) for row, samples in results.times.items() if samples.fastest_peer()]
    families = {OURS: "pt 7 lc '#0b6e4f'", "UCX": "pt 5 lc '#d1722e'", "libfabric": "pt 9 lc '#3b6fb6'",
                NONE: "pt 2 lc '#777777'"}

    def fastest(samples: Samples, family: str) -> float:
        return min((samples.median(name) for name in samples.turns if name.startswith(family)), default=float("nan"))

    script = [
        "$data << END",
        *(f'"{title}" ' + " ".join(str(fastest(samples, family)) for family in families) for title, samples in rows),
        "END",
        f"set terminal svg size 1100,{100 + 20 * len(rows)} font 'sans-serif,13' background 'white'",
        "set logscale x; set grid xtics ytics lc '#cccccc'; set border 1; set tics nomirror scale 0",
        f"set yrange [{len(rows) - 0.5}:-0.5]; set key at screen 0.93,0.99 right top horizontal maxrows 1; set tmargin 2",
        "set xlabel 'Nanoseconds for a round: less is better. Each peer is at its fastest version and monitor.' offset -14",
        "plot " + ", ".join(f"$data using {column}:0:ytic(1) {style} title '{family}'"
                            for column, (family, style) in enumerate(families.items(), 2)),
    ]
    drawn = subprocess.run(["gnuplot"], input="\n".join(script), check=True, stdout=subprocess.PIPE, text=True)
    path.write_text(drawn.stdout)
