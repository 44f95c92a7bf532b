"""The page's plots of long contexts and of the packed cache."""

from collections.abc import Callable

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes

from harness.report import Section

Plot = tuple[Callable[[Axes, Section], None], float]  # With its height in inches.

_GRIDS_IN_A_ROW = 3
_LONGEST_NAME = 24
_MOST_TICKS = 12
_SMALLEST_KL = 1e-7


def wanted(report: Section) -> dict[str, Plot]:
    plots: dict[str, Plot] = {}
    if "long_context" in report:
        plots |= {"position_kl": (_position_kl, 3.2), "position_loss": (_position_loss, 2.8)}
    if "retrieval" in report:
        rows = -(-len(report["retrieval"]["models"]) // _GRIDS_IN_A_ROW)
        plots["retrieval_match"] = (_matches, 0.3 + 1.5 * rows)
        plots["retrieval_probability"] = (_log_probabilities, 0.3 + 1.5 * rows)
    if report["method"].get("cache"):
        plots["cache_bits"] = (_cache_bits, 2.2)
    if report["method"].get("split"):
        plots["split"] = (_split, 3.2)
    return plots


def _label(name: str) -> str:
    """matplotlib would read dollars as mathematics, and leave a name that starts with an underscore out of a legend."""
    short = name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 1]}…"
    return (" " * short.startswith("_") + short).replace("$", r"\$")


def log_scale(axes: Axes) -> None:
    axes.set_yscale("log")
    low, high = axes.get_ylim()
    axes.yaxis.set_major_formatter(ticker.FormatStrFormatter("%.3g"))
    if 10 * low <= high < 100 * low:  # It may hold only one power of ten.
        axes.yaxis.set_minor_locator(ticker.LogLocator(subs=(2, 5)))
    axes.yaxis.set_minor_formatter(ticker.FormatStrFormatter("%.3g") if high < 100 * low else ticker.NullFormatter())


def _along_positions(axes: Axes, long: Section, label: str) -> None:
    axes.set(xlabel="position", ylabel=label, xlim=(0, long["window"]))
    axes.axvspan(0.75 * long["window"], long["window"], color="0.94", zorder=0)
    axes.grid(alpha=0.25)
    axes.legend(ncols=3, loc="lower left", bbox_to_anchor=(0, 1), frameon=False)


def _position_kl(axes: Axes, report: Section) -> None:
    long = report["long_context"]
    colors = {model["name"]: f"C{i}" for i, model in enumerate(long["models"])}
    for group, style, suffix in (("models", ".-", ""), ("cache_alone", "--", ", cache alone")):
        for model in long[group]:
            kl, name = np.maximum(model["kl_by_bin"], _SMALLEST_KL), model["name"]
            axes.plot(long["bin_centres"], kl, style, color=colors[name], label=_label(name) + suffix)
    log_scale(axes)
    _along_positions(axes, long, "KL to the original (nats)")


def _position_loss(axes: Axes, report: Section) -> None:
    long = report["long_context"]
    axes.plot(long["bin_centres"], long["original_loss_by_bin"], ".-", color="black", label="original")
    for i, model in enumerate(long["models"]):
        axes.plot(long["bin_centres"], model["loss_by_bin"], ".-", color=f"C{i}", label=_label(model["name"]))
    _along_positions(axes, long, "log-loss (nats)")


def _grids(axes: Axes, retrieval: Section, score: str, low: float, high: float, form: str) -> None:
    """A panel for each model, in place of `axes`."""
    figure, models, depths = axes.figure, retrieval["models"], retrieval["depths"]
    axes.remove()
    columns = min(len(models), _GRIDS_IN_A_ROW)
    for i, model in enumerate(models):
        panel, grid = figure.add_subplot(-(-len(models) // columns), columns, i + 1), np.array(model["grid"][score])
        edges = np.linspace(0, 100, depths + 1), np.arange(len(grid) + 1) - 0.5
        panel.pcolormesh(*edges, grid, cmap="YlGnBu", vmin=low, vmax=high)
        for (row, depth), value in np.ndenumerate(grid):
            color = "white" if value > low + 0.55 * (high - low) else "black"
            panel.text((depth + 0.5) * 100 / depths, row, form.format(value), ha="center", va="center", size=7, c=color)
        panel.set_title(_label(model["name"]), size=9)
        panel.set(xticks=edges[0], yticks=range(len(grid)), yticklabels=[f"{n:,}" for n in retrieval["lengths"]])
        panel.tick_params(labelleft=i % columns == 0)
        panel.invert_yaxis()
    figure.supxlabel("depth of the needle (% of the haystack)", size=9)
    figure.supylabel("tokens", size=9)


def _matches(axes: Axes, report: Section) -> None:
    _grids(axes, report["retrieval"], "exact_match", 0, 1, "{:.0%}")


def _log_probabilities(axes: Axes, report: Section) -> None:
    low = np.min([model["grid"]["log_probability"] for model in report["retrieval"]["models"]])
    _grids(axes, report["retrieval"], "log_probability", min(low, -1), 0, "{:.1f}")


def _cache_bits(axes: Axes, report: Section) -> None:
    for side, offset in (("keys", -0.2), ("values", 0.2)):
        bits = report["method"]["cache"]["layer_bits"][side]
        axes.bar(np.arange(len(bits)) + offset, bits, 0.4, label=side)
    axes.set(xlabel="layer", ylabel="bits")
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    axes.legend(ncols=2, loc="lower left", bbox_to_anchor=(0, 1), frameon=False)


def _split(axes: Axes, report: Section) -> None:
    splits = sorted(report["method"]["split"], key=lambda one: one["cache_bits"])
    bits, weights, cache = np.array([[one[key] for one in splits] for key in ("cache_bits", "weights_kl", "cache_kl")])
    total, chosen = np.maximum(weights + cache, _SMALLEST_KL), [one["chosen"] for one in splits]
    axes.plot(bits, total, ".-", color="black", label="both")
    for name, kl in (("weights", weights), ("cache", cache)):
        axes.plot(bits, np.maximum(kl, _SMALLEST_KL), "--", label=name)
    axes.plot(bits[chosen], total[chosen], "*", color="C3", markersize=12, label="chosen")
    axes.set(xlabel="bits for each cached value (bits per weight)", ylabel="predicted KL (nats)")
    axes.set_yscale("log")
    axes.set_ylim(total.min() / 30, total.max() * 1.5)  # A wide cache's own KL is all but zero.
    log_scale(axes)
    gap, ticks = np.ptp(bits) / _MOST_TICKS, splits[:1]
    for one in splits:
        ticks += [one] if one["cache_bits"] > ticks[-1]["cache_bits"] + gap else []
    labels = [f"{one['cache_bits']:.2f}\n({one['bits_per_weight']:.2f})" for one in ticks]
    axes.set_xticks([one["cache_bits"] for one in ticks], labels)
    axes.grid(alpha=0.25)
    axes.legend(ncols=4, loc="lower left", bbox_to_anchor=(0, 1), frameon=False)
