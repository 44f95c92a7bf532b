"""The page's plots, as SVG images."""

import base64
import io
import warnings
from collections.abc import Callable
from typing import Any, cast

import matplotlib
import numpy as np
from matplotlib import colors, ticker
from matplotlib.axes import Axes
from matplotlib.collections import QuadMesh
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.patches import Arc

from harness.report import Section, comparisons
from harness.report.pages import drawing, long_plots
from harness.report.pages.long_plots import SMALLEST_KL
from harness.report.schema.method import Coverage
from harness.report.schema.run import MeasuredReport
from harness.report.schema.search import CandidateEntry
from harness.report.summary import PARTS

_PROPOSER_STYLES = {"start": ("black", "s"), "graph": ("C0", "o"), "llm": ("C1", "^"), "random": ("C2", "x")}
_STYLE: Any = {
    "svg.hashsalt": "harness",
    "svg.fonttype": "none",  # A user's names may need glyphs that only the browser has.
    "svg.image_inline": True,
    "text.parse_math": False,
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "font.size": 9.5,
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Arial"],
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_WORST_DRAWN = 1.2  # Times the start's KL. The captions give these three.
_SHOWN_BITS = 4
_MOST_ANCESTORS = 60
_MOST_PROTECTED = 1000
_INCHES = 7.5
COMPACT_INCHES = 4.3  # So narrow that its text is legible when it fills a phone's width. Its `img` has class "compact".
LEGEND_ROW_INCHES = 0.21
COMPACT = ("quality", "memory")


# A function that draws some data, and the height in inches, which may depend on that data.
Plot = tuple[Callable[[Axes, Any], None], float | Callable[[Any], float]]


def by_name(report: MeasuredReport, name: str) -> str:
    """Draws one of the plots of a run's page, and returns it as `image` does."""
    return image(_PLOTS[name], report, COMPACT_INCHES if name in COMPACT else _INCHES)


def image(plot: Plot, data: object, inches: float = _INCHES) -> str:
    """Draws a plot, and returns its SVG as a `data:` address. A browser runs no script in an image."""
    drawer, height = plot
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure(figsize=(inches, height(data) if callable(height) else height), layout="constrained")
        drawer(figure.add_subplot(), data)
        figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"


def _memory(axes: Axes, report: MeasuredReport) -> None:
    plan = report["plan"]
    left = 0.0
    for name, size in plan["parts_bytes"].items():
        axes.barh(0, size / 2**30, left=left, label=PARTS[name])
        left += size / 2**30
    if (capacity := plan["capacity_bytes"] / 2**30) < 3 * left:
        axes.axvline(capacity, color="black", linestyle="--", label="capacity")
    axes.set(xlabel="GiB on each device (predicted)", yticks=[])
    axes.spines["left"].set_visible(False)
    axes.legend(ncols=3, loc="lower left", bbox_to_anchor=(0, 1), frameon=False)


def _log_kl(axes: Axes, label: str) -> None:
    long_plots.log_scale(axes)
    axes.set_ylabel(label)
    axes.grid(alpha=0.25)


def _quality(axes: Axes, report: MeasuredReport) -> None:
    models = comparisons.models(report)[: long_plots.MOST_MODELS]
    curves = report["profile"]["predicted_curves"]
    sizes = [model["bits_per_weight"] for model in models]
    left = min(sizes) - 1
    right = max(sizes) + 1
    for i, model in enumerate(models):
        color = f"C{i}"
        curve = [p for p in curves.get(model["name"], ()) if left <= p["bits_per_weight"] <= right]
        bits = [p["bits_per_weight"] for p in curve]
        kls = [max(p["kl"], SMALLEST_KL) for p in curve]
        axes.plot(bits, kls, color=color, linestyle="--", linewidth=1)
        kl = max(model["kl"], SMALLEST_KL)
        errors = np.abs(np.maximum(model["kl_interval"], kl / 10) - kl)[:, None]  # A log axis cannot reach zero.
        style: Any = {"fmt": "s" if model["role"] == "peer" else "o", "mfc": color if model["front"] else "white"}
        axes.errorbar(sizes[i], kl, errors, color=color, capsize=3, label=long_plots.label(model["name"]), **style)
    front = sorted((model["bits_per_weight"], max(model["kl"], SMALLEST_KL)) for model in models if model["front"])
    bits, kls = map(list, zip(*front, (right, front[-1][1]), strict=True))
    axes.step(bits, kls, where="post", color="0.6", linewidth=1, zorder=1, label="the front")
    axes.set(xlabel="bits per weight", xlim=(left, right))
    _log_kl(axes, "KL to the original (nats)")
    axes.figure.legend(loc="outside upper center", ncols=2, frameon=False, columnspacing=1, handletextpad=0.4)


def _quality_inches(report: MeasuredReport) -> float:
    entries = 2 + len(report["baselines"]) + len(report.get("peers", ()))
    return 2.3 + LEGEND_ROW_INCHES * -(-min(entries, long_plots.MOST_MODELS + 1) // 2)


def _heat_map(axes: Axes, by_matrix: Section, **style: Any) -> QuadMesh:
    values = np.array([by_matrix[matrix][: long_plots.MOST_LAYERS] for matrix in by_matrix], float)
    shown = np.ma.masked_equal(values, 0)  # A layer lacks that matrix.
    mesh = axes.pcolormesh(np.arange(values.shape[1]), np.arange(len(values)), shown, **style)
    axes.set(xlabel="layer", yticks=range(len(values)), yticklabels=list(by_matrix))
    axes.invert_yaxis()
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    return mesh


def _log_bar(axes: Axes, shaded: QuadMesh | AxesImage, title: str) -> None:
    """Adds a logarithmic colour bar with plain labels. The usual ones are mathtext, which is off."""
    bar = axes.figure.colorbar(shaded, label=title, pad=0.02)
    long_plots.log_labels(bar.ax)


def _sensitivity(axes: Axes, report: MeasuredReport) -> None:
    at = int(np.abs(np.array(report["profile"]["widths"]) - _SHOWN_BITS).argmin())  # ggml's rates are not whole.
    per_byte = {
        matrix: np.array(options["own"]["kl"])[:, at] * 2**20 / options["own"]["stored_bytes"][at]
        for matrix, options in report["profile"]["options"].items()
    }
    least = max(values.max() for values in per_byte.values()) / 1e4 + 1e-30  # Dead matrices would stretch the scale.
    shown = {m: np.where(report["method"]["bits"][m], np.maximum(v, least), 0) for m, v in per_byte.items()}
    mesh = _heat_map(axes, shown, cmap="YlOrRd", norm=colors.LogNorm())
    _log_bar(axes, mesh, "KL per MiB (predicted)")


def _bits(axes: Axes, report: MeasuredReport) -> None:
    by_matrix = report["method"]["bits"]
    variants = [report["method"]["variants"][matrix] for matrix in by_matrix]
    bits = np.array([by_matrix[matrix] for matrix in by_matrix], float)
    widths = report["profile"]["widths"]
    fewest = 1 if 1 in widths else 2
    step = 0.5 if any(width % 1 for width in widths) else 1  # Each width has a colour of its own.
    shades = matplotlib.colormaps["YlGnBu"].resampled(round((8 - fewest) / step) + 1)
    mesh = _heat_map(axes, by_matrix, cmap=shades, vmin=fewest - step / 2, vmax=8 + step / 2)
    if bits.shape[1] <= 48:
        for (row, layer), width in np.ndenumerate(bits):
            if not width:
                continue
            label = f"{width:.2g}{'' if variants[row][layer] == 'own' else variants[row][layer][0]}"
            axes.text(layer, row, label, ha="center", va="center", size=7, color="white" if width > 5 else "black")
    axes.figure.colorbar(mesh, label="bits", ticks=range(fewest, 9), pad=0.02)


def _expert_map(axes: Axes, table: np.ndarray, **style: Any) -> AxesImage:
    """Draws a table by layer and expert as a raster, since a large MoE model has over ten thousand cells."""
    cells = axes.imshow(table.T, aspect="auto", interpolation="none", **style)
    axes.set(xlabel="MoE layer", ylabel="expert")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(ticker.MaxNLocator(integer=True))
    return cells


def _expert_bits(axes: Axes, report: MeasuredReport) -> None:
    bits = np.mean(list(report["experts"]["bits"].values()), axis=0)
    cells = _expert_map(axes, np.ma.masked_equal(bits, 0), cmap=matplotlib.colormaps["YlGnBu"].with_extremes(bad="red"))
    for layer, expert in report["experts"]["protected"][:_MOST_PROTECTED]:
        axes.plot(float(layer), float(expert), "*", color="darkorange")
    axes.figure.colorbar(cells, label="bits", pad=0.02)


def _coverage(axes: Axes, report: MeasuredReport) -> None:
    tokens = np.array(cast(Coverage, report["experts"]["coverage"])["tokens"])  # The page checks that there is one.
    shades = matplotlib.colormaps["viridis"].with_extremes(bad="red")
    _log_bar(axes, _expert_map(axes, tokens, cmap=shades, norm=colors.LogNorm()), "tokens")


def _routing(axes: Axes, report: MeasuredReport) -> None:
    axes.plot(np.array(report["experts"]["routing_agreement_by_layer"], float).ravel(), marker=".")
    axes.set(xlabel="MoE layer", ylabel="agreement")
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    axes.grid(alpha=0.25)


def _scored_candidates(report: MeasuredReport) -> list[CandidateEntry]:
    return [candidate for candidate in report["search"]["candidates"] if "metrics" in candidate]


def _scatter(axes: Axes, points: list[tuple[float, CandidateEntry]], ceiling: float = np.inf) -> None:
    for proposer, (color, marker) in _PROPOSER_STYLES.items():
        if proposed := [
            (x, min(c["metrics"]["predicted_kl"], ceiling)) for x, c in points if c["proposer"] == proposer
        ]:
            xs, kls = np.transpose(proposed)
            axes.scatter(xs, kls, color=color, marker=marker, s=24, label=proposer, zorder=3)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    _log_kl(axes, "KL (predicted)")
    axes.legend(ncols=5, loc="lower left", bbox_to_anchor=(0, 1), frameon=False)


def _progress(axes: Axes, report: MeasuredReport) -> None:
    scored = _scored_candidates(report)
    best = np.minimum.accumulate([candidate["metrics"]["predicted_kl"] for candidate in scored])
    axes.step(range(len(best)), best, where="post", color="0.4", linewidth=1, label="best so far")
    axes.set_xlabel("evaluation")
    ceiling = _WORST_DRAWN * best[0]  # A few bad candidates would flatten all the rest.
    _scatter(axes, list(enumerate(scored)), ceiling)


def _lineage(axes: Axes, report: MeasuredReport) -> None:
    """Draws the winner's ancestors in a row, with arcs to their parents.

    On an axis of KL, the late ones would lie too close together to tell their parents.
    """
    ancestors = [report["search"]["candidates"][number] for number in report["search"]["lineage"][-_MOST_ANCESTORS:]]
    places = {candidate["number"]: x for x, candidate in enumerate(ancestors)}
    for x, candidate in enumerate(ancestors):
        for parent in places.keys() & candidate["parents"]:
            is_mate = parent != candidate["parents"][0]
            span = abs(x - places[parent])
            side = 180 if is_mate else 0
            color = "0.7" if is_mate else "0.3"
            axes.add_patch(Arc((x - span / 2, 0), span, 2 * span**0.5, angle=side, theta2=180, color=color))
    for proposer, (color, _) in _PROPOSER_STYLES.items():
        if xs := [x for x, candidate in enumerate(ancestors) if candidate["proposer"] == proposer]:
            axes.scatter(xs, [0] * len(xs), s=min(20, 480 / len(places)) ** 2, color=color, label=proposer, zorder=3)
    for x, candidate in enumerate(ancestors):
        label = f"{candidate['number']:d}{'*' if candidate['trial'] else ''}"
        size = min(8, 220 / len(places))
        axes.text(x, 0, label, ha="center", va="center_baseline", size=size, color="white")
    axes.set_axis_off()
    axes.legend(ncols=4, loc="lower left", bbox_to_anchor=(0, 1), frameon=False, markerscale=0.4)


_PLOTS: dict[str, Plot] = {
    "memory": (_memory, 1.7),
    "quality": (_quality, _quality_inches),
    "sensitivity": (_sensitivity, 2.2),
    "bits": (_bits, 2.2),
    "expert_bits": (_expert_bits, 2.6),
    "coverage": (_coverage, 2.6),
    "routing": (_routing, 1.6),
    "position_kl": (long_plots.position_kl, 3.0),
    "position_loss": (long_plots.position_loss, 2.6),
    "retrieval_match": (long_plots.matches, long_plots.grid_inches),
    "retrieval_probability": (long_plots.log_probabilities, long_plots.grid_inches),
    "cache_bits": (long_plots.cache_bits, 2.0),
    "split": (long_plots.split, 3.0),
    "progress": (_progress, 2.8),
    "lineage": (_lineage, 2.2),
    "graph": (drawing.used_graph, drawing.inches),
}
