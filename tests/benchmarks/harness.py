"""Timing and reporting for the benchmarks. They print figures; only a wrong answer fails them."""

import gc
import statistics
import time
import tracemalloc

from refshard.text import format_bytes


def median_time(work, inputs, clock=time.process_time):
    """Median seconds of `work(each)` over `inputs`, and the results. Give fresh inputs, so that no cache answers."""
    times, results = [], []
    gc.collect()
    for each in inputs:
        start = clock()
        results.append(work(each))
        times.append(clock() - start)
    return statistics.median(times), results


def peak_memory(work):
    """The most bytes that Python and numpy held at once during `work()`."""
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def format_seconds(seconds):
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} µs"


def report(work, figure, target=None, met=None):
    """Print one row. `met` says whether the figure reaches `target`."""
    verdict = "" if target is None else f"  [target {target}: {'met' if met else 'MISSED'}]"
    print(f"{work:<58} {figure}{verdict}", flush=True)


def report_speedup(work, ours, peer, target, memory=None):
    """Print our time beside the peer's, against a target ratio."""
    figure = f"ours {format_seconds(ours)}, torch {format_seconds(peer)}, {peer / ours:,.1f}x"
    peak = "" if memory is None else f", peak {format_bytes(memory)}"
    report(work, figure + peak, f"{target:,}x", peer / ours >= target)


def report_growth(work, small, large, limit=15):
    """Print how (seconds, bytes) grew from one size to ten times that size."""
    time_ratio, memory_ratio = large[0] / small[0], large[1] / small[1]
    figure = (
        f"time x{time_ratio:.1f} ({format_seconds(large[0])}), memory x{memory_ratio:.1f} ({format_bytes(large[1])})"
    )
    report(work, figure, f"at most x{limit}", max(time_ratio, memory_ratio) <= limit)
