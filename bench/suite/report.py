"""The results as Markdown tables and as JSON."""

import os
import platform
import statistics
from dataclasses import asdict
from pathlib import Path

from .comparisons import KERNEL, OURS, Compared
from .limits import Bound, Probed


def figure(value: float | None) -> str:
    """Three significant digits."""
    if value is None:
        return ""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:#.3g}".rstrip(".")


def table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows]
    lines.insert(1, "|" + "|".join("-" * (width + 2) for width in widths) + "|")
    return "\n".join(lines)


def verdict(result: Compared, with_targets: bool) -> str:
    if result.fell_back():
        return "stayed on the kernel"
    target = result.comparison.target
    met = result.speedup(OURS) >= target
    return f"{target:g}×, {'met' if met else 'missed'}" if with_targets else ""


def comparison_table(results: list[Compared], with_targets: bool) -> str:
    rows = [["Work", "Path", "Median", "Speed-up", "Target", "p99, µs", "CPU a message, µs"]]
    for result in results:
        for variant in result.samples:
            median = result.median(variant)
            rows.append([
                result.comparison.title if variant == KERNEL else "",
                variant,
                f"{figure(median.value)} {result.comparison.unit}",
                "" if variant == KERNEL else f"{figure(result.speedup(variant))}×",
                verdict(result, with_targets) if variant == OURS else "",
                figure(median.p99_us),
                figure(median.cpu_us_per_message),
            ])
    return table(rows)


def side_by_side(results: list[Compared]) -> str:
    rows = [["", KERNEL, OURS, ""]]
    for result in results:
        rows.append([
            result.comparison.title,
            *(f"{figure(result.median(variant).value)} {result.comparison.unit}"
              for variant in (KERNEL, OURS)),
            verdict(result, False) or f"{figure(result.speedup(OURS))} times as fast",
        ])
    return table(rows)


def median_of(result: Probed, bound: Bound) -> float:
    return statistics.median(sample[bound.key] for sample in result.samples)


def limit_table(results: list[Probed]) -> str:
    rows = [["Scale and overhead", "Median", "Target"]]
    for result in results:
        for bound in result.probe.bounds:
            value = median_of(result, bound)
            unit = bound.unit if bound.unit in "×%" else " " + bound.unit
            rows.append([bound.title, figure(value) + unit,
                         f"{'at least' if bound.at_least else 'at most'} {bound.limit:g}{unit}, "
                         + ("met" if bound.holds(value) else "missed")])
    return table(rows)


def machine() -> str:
    models = [line.partition(":")[2].strip()
              for line in Path("/proc/cpuinfo").read_text().splitlines()
              if line.startswith("model name")]
    release = ".".join(platform.release().split(".")[:2])
    return f"{(models or [platform.machine()])[0]}, {os.cpu_count()} CPUs, Linux {release}"


def as_json(compared: list[Compared], probed: list[Probed]) -> dict[str, object]:
    return {
        "machine": machine(),
        "comparisons": [{
            "name": result.comparison.name,
            "title": result.comparison.title,
            "unit": result.comparison.unit,
            "target": result.comparison.target,
            "fell_back": result.fell_back(),
            "paths": {variant: {"median": asdict(result.median(variant)),
                                "speedup": result.speedup(variant),
                                "runs": [asdict(sample) for sample in samples]}
                      for variant, samples in result.samples.items()},
        } for result in compared],
        "limits": [{
            "name": result.probe.name,
            "bounds": [{**asdict(bound), "median": median_of(result, bound)}
                       for bound in result.probe.bounds],
            "runs": result.samples,
        } for result in probed],
    }
