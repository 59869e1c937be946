"""What the benchmarks share: timing, and tables of ratios beside their targets."""

import statistics
import time


def median_seconds(action, *, seconds=0.5, at_least=5):
    """The median time of `action()`, after one call to warm up."""
    action()
    times = []
    stop = time.perf_counter() + seconds
    while len(times) < at_least or time.perf_counter() < stop:
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def in_turns(measurements, *, rounds=5):
    """Run the named measurements in turn, so that noise hits all alike. Gives their medians."""
    results = {name: [] for name in measurements}
    for _ in range(rounds):
        for name, measure in measurements.items():
            results[name].append(measure())
    return {name: statistics.median(values) for name, values in results.items()}


def duration(seconds):
    for unit, size in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= size or unit == "µs":
            value = seconds / size
            return f"{value:.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"
    raise AssertionError


def faster(ours, peer, target):
    """The cell for "at least `target` times faster than the peer"."""
    return f"{peer / ours:.3g}x faster (target {target}x{', MISSED' * (peer / ours < target)})"


def within(ours, peer, target):
    """The cell for "at most `target` times the peer's time"."""
    return f"{ours / peer:.2f}x its time (target {target}x{', MISSED' * (ours / peer > target)})"


def table(title, header, rows):
    print(f"\n### {title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
