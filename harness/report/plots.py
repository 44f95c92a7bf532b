"""The page's plots, as SVG images."""

import base64
import io
import warnings
from typing import Any

import matplotlib
import numpy as np
from matplotlib import colors, ticker
from matplotlib.axes import Axes
from matplotlib.collections import QuadMesh
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.patches import Arc

from harness.report import Section, drawing, long_plots
from harness.report.summary import PARTS

_PROPOSER_STYLES = {"start": ("black", "s"), "graph": ("C0", "o"), "llm": ("C1", "^"), "random": ("C2", "x")}
_STYLE = {"svg.hashsalt": "harness", "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}
_WORST_DRAWN = 1.2  # Times the start's KL; the caption in page.html says so.
_SHOWN_BITS = 4  # In the heat map; the caption says so.
_SMALLEST_KL = 1e-7  # For log axes.


def draw(report: Section) -> dict[str, str]:
    """Each plot as a `data:` address."""
    plots: dict[str, long_plots.Plot] = {"memory": (_memory, 1.6)}
    if report["status"] == "measured":
        plots |= {"quality": (_quality, 3.8), "sensitivity": (_sensitivity, 2.4), "bits": (_bits, 2.4)}
        plots |= long_plots.wanted(report)
        if experts := report.get("experts"):
            plots |= {"expert_bits": (_expert_bits, 3.2), "routing": (_routing, 1.8)}
            plots |= {"coverage": (_coverage, 3.2)} if experts["coverage"] else {}
        if report["search"]["evaluations"]:
            plots |= {"progress": (_progress, 3.2), "lineage": (_lineage, 2.4)}
        if report["search"]["graph"]["edges"]:
            plots["graph"] = (drawing.used_graph, drawing.inches(report))
    return {name: image(plot, report, has_names=name == "graph") for name, plot in plots.items()}


def image(plot: long_plots.Plot, report: Section, *, has_names: bool) -> str:
    """A user's names may need glyphs that only the browser has, so with those the labels stay text."""
    (drawer, height), svg = plot, io.BytesIO()
    style: Any = _STYLE | {"svg.fonttype": "none" if has_names else "path"}
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure(figsize=(7.5, height), layout="constrained")
        drawer(figure.add_subplot(), report)
        figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"


def _memory(axes: Axes, report: Section) -> None:
    plan, left = report["plan"], 0.0
    for name, size in plan["parts_bytes"].items():
        axes.barh(0, size / 2**30, left=left, label=PARTS[name])
        left += size / 2**30
    if (capacity := plan["capacity_bytes"] / 2**30) < 3 * left:
        axes.axvline(capacity, color="black", linestyle="--", label="capacity")
    axes.set(xlabel="GiB on each device (predicted)", yticks=[])
    axes.spines["left"].set_visible(False)
    axes.legend(ncols=5, loc="lower left", bbox_to_anchor=(0, 1), frameon=False)


def _log_kl(axes: Axes, label: str) -> None:
    long_plots.log_scale(axes)
    axes.set_ylabel(label)
    axes.grid(alpha=0.25)


def _quality(axes: Axes, report: Section) -> None:
    ours = {"name": "winner", "bits_per_weight": report["size"]["bits_per_weight"], **report["quality"]}
    for i, point in enumerate([ours, *report["baselines"]]):
        curve = report["profile"]["predicted_curves"][point["name"]]
        bits, kl = np.transpose([(p["bits_per_weight"], max(p["kl"], _SMALLEST_KL)) for p in curve])
        axes.plot(bits, kl, color=f"C{i}", linestyle="--", linewidth=1, label=f"{point['name']}, predicted")
        errors = np.abs(np.subtract(point["kl_interval"], point["kl"]))[:, None]
        at = (point["bits_per_weight"], max(point["kl"], _SMALLEST_KL))
        axes.errorbar(*at, errors, fmt="o", color=f"C{i}", capsize=3, label=f"{point['name']}, measured")
    axes.set_xlabel("bits per weight")
    _log_kl(axes, "KL to the original (nats)")
    axes.legend(ncols=2, frameon=False)


def _heat_map(axes: Axes, by_matrix: Section, **style: Any) -> QuadMesh:
    values = np.array(list(by_matrix.values()))
    mesh = axes.pcolormesh(np.arange(values.shape[1]), np.arange(len(values)), values, **style)
    axes.set(xlabel="layer", yticks=range(len(values)), yticklabels=list(by_matrix))
    axes.invert_yaxis()
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    return mesh


def _sensitivity(axes: Axes, report: Section) -> None:
    at = report["profile"]["widths"].index(_SHOWN_BITS)
    per_byte = {
        matrix: np.array(options["own"]["kl"])[:, at] * 2**20 / options["own"]["stored_bytes"][at]
        for matrix, options in report["profile"]["options"].items()
    }
    least = max(values.max() for values in per_byte.values()) / 1e4 + 1e-30  # Dead matrices would stretch the scale.
    mesh = _heat_map(axes, {m: np.maximum(v, least) for m, v in per_byte.items()}, cmap="YlOrRd", norm=colors.LogNorm())
    axes.figure.colorbar(mesh, label="KL per MiB (predicted)", pad=0.02)


def _bits(axes: Axes, report: Section) -> None:
    by_matrix, variants = report["method"]["bits"], list(report["method"]["variants"].values())
    bits = np.array(list(by_matrix.values()))
    mesh = _heat_map(axes, by_matrix, cmap=matplotlib.colormaps["YlGnBu"].resampled(7), vmin=1.5, vmax=8.5)
    if bits.shape[1] <= 48:
        for (row, layer), width in np.ndenumerate(bits):
            label = f"{width:.2g}{'' if variants[row][layer] == 'own' else variants[row][layer][0]}"
            axes.text(layer, row, label, ha="center", va="center", size=7, color="white" if width > 5 else "black")
    axes.figure.colorbar(mesh, label="bits", ticks=range(2, 9), pad=0.02)


def _expert_map(axes: Axes, table: np.ndarray, **style: Any) -> AxesImage:
    """A raster: a large mixture has over ten thousand cells."""
    image = axes.imshow(table.T, aspect="auto", interpolation="none", **style)
    axes.set(xlabel="layer", ylabel="expert")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(ticker.MaxNLocator(integer=True))
    return image


def _expert_bits(axes: Axes, report: Section) -> None:
    bits = np.mean(list(report["experts"]["bits"].values()), axis=0)
    image = _expert_map(axes, np.ma.masked_equal(bits, 0), cmap=matplotlib.colormaps["YlGnBu"].with_extremes(bad="red"))
    for layer, expert in report["experts"]["protected"]:
        axes.plot(layer, expert, "*", color="darkorange")
    axes.figure.colorbar(image, label="bits", pad=0.02)


def _coverage(axes: Axes, report: Section) -> None:
    tokens = np.array(report["experts"]["coverage"]["tokens"])
    shades = matplotlib.colormaps["viridis"].with_extremes(bad="red")
    axes.figure.colorbar(_expert_map(axes, tokens, cmap=shades, norm=colors.LogNorm()), label="tokens", pad=0.02)


def _routing(axes: Axes, report: Section) -> None:
    axes.plot(report["experts"]["routing_agreement_by_layer"], marker=".")
    axes.set(xlabel="layer", ylabel="agreement")
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    axes.grid(alpha=0.25)


def _scored(report: Section) -> list[Section]:
    return [candidate for candidate in report["search"]["candidates"] if "metrics" in candidate]


def _scatter(axes: Axes, points: list[tuple[float, Section]], ceiling: float = np.inf) -> None:
    for proposer, (color, marker) in _PROPOSER_STYLES.items():
        if own := [(x, min(c["metrics"]["predicted_kl"], ceiling)) for x, c in points if c["proposer"] == proposer]:
            xs, kls = np.transpose(own)
            axes.scatter(xs, kls, color=color, marker=marker, s=24, label=proposer, zorder=3)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    _log_kl(axes, "KL (predicted)")
    axes.legend(ncols=5, loc="lower left", bbox_to_anchor=(0, 1), frameon=False)


def _progress(axes: Axes, report: Section) -> None:
    scored = _scored(report)
    best = np.minimum.accumulate([candidate["metrics"]["predicted_kl"] for candidate in scored])
    axes.step(range(len(best)), best, where="post", color="0.4", linewidth=1, label="best so far")
    axes.set_xlabel("evaluation")
    ceiling = _WORST_DRAWN * best[0]  # A few bad candidates would flatten all the rest.
    _scatter(axes, list(enumerate(scored)), ceiling)


def _lineage(axes: Axes, report: Section) -> None:
    """Arcs over a row of ancestors. On an axis of KL, the late ones would lie too close to tell their parents."""
    ancestors = [report["search"]["candidates"][number] for number in report["search"]["lineage"]]
    places = {candidate["number"]: x for x, candidate in enumerate(ancestors)}
    for x, candidate in enumerate(ancestors):
        for i, parent in enumerate(candidate["parents"]):
            span, side, color = x - places[parent], 180 * (i > 0), "0.7" if i else "0.3"
            axes.add_patch(Arc((x - span / 2, 0), span, 2 * span**0.5, angle=side, theta2=180, color=color))
    for proposer, (color, _) in _PROPOSER_STYLES.items():
        if own := [x for x, candidate in enumerate(ancestors) if candidate["proposer"] == proposer]:
            axes.scatter(own, [0] * len(own), s=min(20, 480 / len(places)) ** 2, color=color, label=proposer, zorder=3)
    for x, candidate in enumerate(ancestors):
        label, size = f"{candidate['number']}{'*' * candidate['trial']}", min(8, 220 / len(places))
        axes.text(x, 0, label, ha="center", va="center_baseline", size=size, color="white")
    axes.set_axis_off()
    axes.legend(ncols=4, loc="lower left", bbox_to_anchor=(0, 1), frameon=False, markerscale=0.4)
