"""Formats a benchmark's result for a terminal."""

from collections.abc import Sequence

from harness.common.quantities import format_size
from harness.report import Section


def _columns(rows: Sequence[Sequence[str]], left: int) -> list[str]:
    """Aligns a table: `left` columns of text, then figures. A shorter row is a failure, and may overflow."""
    widths = [max(map(len, column)) for column in zip(*(row for row in rows if len(row) == len(rows[0])), strict=True)]
    aligned = [str.ljust] * left + [str.rjust] * len(widths)
    return [
        "  ".join(align(cell, width) for cell, width, align in zip(row, widths, aligned, strict=False)) for row in rows
    ]


def _header(result: Section) -> str:
    return f"{result['device']}; the {result['backend']} kernels; memory at {result['bandwidth'] / 1e9:,.1f} GB/s"


def _autotuning_lines(entries: Sequence[Section]) -> list[str]:
    lines = []
    for entry in entries:
        tried = f"{entry['name']}: of {entry['evaluations']} variants, "
        if not (best := entry["challenger"]):
            lines.append(f"{tried}none but the default runs")
            continue
        changes = ", ".join(f"{knob}={value}" for knob, value in best.items() if value != entry["default"][knob])
        verdict = "it wins" if entry["winner"] == best else "the default stays"
        figure = "{:.2f} ({:.2f} to {:.2f})".format(entry["speedup"], *entry["speedup_interval"])
        lines.append(f"{tried}the best ({changes}) has {figure} times the default's speed, so {verdict}")
    return ["", "Operator search", *lines] if lines else []


def of_kernels(result: Section) -> str:
    """Formats the result of benchmarking the kernels."""
    peers = list(dict.fromkeys(name for entry in result["products"] for name in entry.get("speedups", ())))
    rows = [["Product", "Inputs", "Format", "Error", "µs", "GB/s", "Of memory", "GFLOP/s", *(f"/ {n}" for n in peers)]]
    for entry in result["products"]:
        head = [
            f"{entry['shape']}, {entry['batch']} x {entry['rows']} x {entry['columns']}",
            str(entry["m"]),
            entry["format"],
        ]
        if "failure" in entry:
            rows.append([*head, f"FAILED: {entry['failure']}"])
            continue
        rates = f"{entry['bytes_per_second'] / 1e9:,.1f}", f"{entry['bandwidth_share']:.0%}"
        figures = (
            f"{entry['error']:.0e}",
            f"{entry['seconds'] * 1e6:,.1f}",
            *rates,
            f"{entry['flops_per_second'] / 1e9:,.0f}",
        )
        ratios = (f"{entry['speedups'][name]:.2f}" if name in entry["speedups"] else "" for name in peers)
        rows.append([*head, *figures, *ratios])
    rotations = [["Hadamard", "Block", "Error", "µs", "/ XLA"]]
    for entry in result["rotations"]:
        rotations.append([f"{entry['rows']} x {entry['columns']}", str(entry["block"])])
        if "failure" in entry:
            rotations[-1] += [f"FAILED: {entry['failure']}"]
        else:
            rotations[-1] += [
                f"{entry['error']:.0e}",
                f"{entry['seconds'] * 1e6:,.1f}",
                f"{entry['speedups']['xla']:.2f}",
            ]
    lines = [_header(result), "A column that starts with / has our speed over that peer's.", "", *_columns(rows, 3)]
    lines += [f"The peer {name} was left out: {why}." for name, why in result["unavailable"].items()]
    tunings = [entry["search"] for entry in result["products"] if entry.get("search")]
    return "\n".join([*lines, "", *_columns(rotations, 1), *_autotuning_lines(tunings)])


def of_model(result: Section) -> str:
    """Formats the result of benchmarking a model."""

    def speeds(entry: Section) -> list[str]:
        spans = (
            (entry[f"{kind}_tokens_per_second"], min(rounds), max(rounds)) for kind, rounds in entry["rounds"].items()
        )
        return ["{:,.1f} ({:,.1f} to {:,.1f})".format(*span) for span in spans]

    def compared(label: str, entry: Section) -> list[list[str]]:
        ratios = (f"{entry[f'{kind}_ratio']:.2f}" for kind in entry["rounds"])
        return [[label, *speeds(entry)], ["  ours over it", *ratios]]

    kinds = [f"Decoding at {result['context']:,}"] if result["context"] else ["Decoding", "Prefill"]
    rows = [["Tokens/s, median (range)", *kinds], ["harness", *speeds(result)]]
    for other in result["beside"]:
        rows += compared(f"harness, {other['name']}", other)
    for peer in result["peers"]:
        rows += compared(f"{peer['program']} ({peer['backends']}), {peer['name']}", peer)
    notes = [
        f"A token reads {format_size(result['bytes_per_token'])}, at {result['bandwidth_share']:.0%} of the memory's "
        "speed."
    ]
    if predicted := result["predicted_tokens_per_second"]:
        notes[0] += f" The prediction for decoding was {predicted:,.1f} tokens/s."
    notes += map(_settings_line, result["peers"])
    return "\n".join([_header(result), "", *_columns(rows, 1), "", *notes, *_autotuning_lines(result["variants"])])


def _settings_line(peer: Section) -> str:
    chosen = (
        f"{kind} with {' '.join(f'{flag} {value}' for flag, value in switches.items()) or 'its defaults'}"
        for kind, switches in peer["settings"].items()
    )
    return f"{peer['program']} {peer['build']}, {peer['name']}: {'; '.join(chosen)}."
