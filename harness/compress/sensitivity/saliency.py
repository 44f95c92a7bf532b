"""Measures how much each expert of an MoE matters: its traffic, its gate, and its effect on the model's output."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from harness.workspace.arrays import Arrays

_TRUSTED_TOKENS = 32  # An expert that got this many has an effect halfway between the measured one and its layer's.
_UNSEEN = 0.1  # Of an average expert's traffic, credited to each: other text has other routes.
_HUGE_SHARE = 0.005  # The thresholds of Super Experts (arXiv 2507.23279): the top 0.5%, above a tenth of the largest.
_HUGE_FLOOR = 0.1
_RELIED_ON = 0.25  # Of an average expert's gates. A kind of text that gives an expert so much relies on it.
_WINDOW_PARTS = 3  # A window of other languages holds so many passages.


def gate_shares(chosen: np.ndarray, gates: np.ndarray, windows: int, experts: int) -> np.ndarray:
    """Returns each expert's share of the gates in each part of each window, [windows, parts, experts].

    `chosen` and `gates` are the routes, [tokens, k].
    """
    tokens = np.arange(len(chosen))
    parts = tokens * windows * _WINDOW_PARTS // len(tokens)
    totals = np.zeros((windows * _WINDOW_PARTS, experts))
    np.add.at(totals, (parts[:, None], chosen), gates)
    return (totals / (totals.sum(1, keepdims=True) + 1e-30)).reshape(windows, _WINDOW_PARTS, experts)


def relied_on(shares: np.ndarray, kinds: Sequence[str]) -> np.ndarray:
    """Returns which experts some kind of text relies on, from `gate_shares` and each window's kind.

    One language is a small part of its kind, so an expert also counts if any one passage uses it more than the average.
    """
    loads = shares * shares.shape[-1]
    by_kind = np.stack([loads[np.array(kinds) == kind].mean((0, 1)) for kind in set(kinds)])
    return (by_kind.max(0) >= _RELIED_ON) | (loads.max((0, 1)) >= 1)


class Traffic:
    """A `Watch` that sums up what reaches a layer's experts."""

    def __init__(self, experts: int) -> None:
        self.arrays: Arrays = {name: np.zeros(experts) for name in ("tokens", "mass", "peak")}

    def __call__(self, expert: int, gates: np.ndarray, outputs: np.ndarray) -> None:
        self.arrays["tokens"][expert] += len(gates)
        self.arrays["mass"][expert] += np.square(gates, dtype=np.float64).sum()
        self.arrays["peak"][expert] = max(self.arrays["peak"][expert], np.abs(outputs).max())


@dataclasses.dataclass(frozen=True, kw_only=True)
class Experts:
    """What the profile measures of the experts. Arrays are [MoE layers, experts, ...]."""

    # On the calibration and search texts.
    tokens: np.ndarray
    mass: np.ndarray  # The sum of the tokens' squared gates.
    peak: np.ndarray  # The largest value that the expert adds to the residual stream.
    # On the search text alone, which has gradients.
    probed_tokens: np.ndarray
    probed_mass: np.ndarray
    sensitivity: np.ndarray  # [..., routed matrices, without and with feedback]
    removal: np.ndarray  # The KL that an output of zeros would cost, to second order.
    rerouting: np.ndarray  # [MoE layers, 1]: see `rerouting.measure`.
    relied_on: np.ndarray | None = None  # By some kind of text, if the texts' kinds are known. These are never pruned.

    @property
    def frequency(self) -> np.ndarray:
        """Returns each expert's share of its layer's tokens."""
        return self.tokens / self.tokens.sum(1, keepdims=True)

    def shares(self, measured: np.ndarray) -> np.ndarray:
        """Predicts each expert's share of its layer's KL on other text, from a measured KL [layers, experts].

        That is an expert's mass, times the effect of each unit of it. Few tokens give a noisy effect, and none give
        none, so it is drawn towards the layer's.
        """
        effect = measured / (self.probed_mass + 1e-30)
        usual = measured.sum(1, keepdims=True) / self.probed_mass.sum(1, keepdims=True) + 1e-30
        trust = self.probed_tokens / (self.probed_tokens + _TRUSTED_TOKENS)
        saliency = (self.mass + _UNSEEN * self.mass.mean(1, keepdims=True)) * (trust * effect + (1 - trust) * usual)
        return saliency / saliency.sum(1, keepdims=True)

    @property
    def pruning_loss(self) -> np.ndarray:
        """Returns the predicted KL of dropping each expert."""
        return self.shares(self.removal) * self.removal.sum(1, keepdims=True)

    @property
    def huge(self) -> np.ndarray:
        """Marks the few experts that write a model's massive activations, which its attention sinks depend on."""
        return (self.peak > np.quantile(self.peak, 1 - _HUGE_SHARE)) & (self.peak > _HUGE_FLOOR * self.peak.max())

    @property
    def forms_sinks(self) -> np.ndarray:
        """Marks the layers through which a sequence's first token becomes the attention sink, [MoE layers].

        They reach to the last huge expert of the model's first half. Later ones take the massive activations away.
        """
        layers = np.arange(len(self.peak))
        return layers <= layers[self.huge.any(1) & (2 * layers < len(layers))].max(initial=-1)
