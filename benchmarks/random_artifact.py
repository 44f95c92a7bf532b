"""Writes an artifact of random weights with a model's shapes and a recipe's formats, for `harness bench` to time.

    python benchmarks/random_artifact.py HuggingFaceTB/SmolLM2-1.7B-Instruct random-1.7b --recipe default --size 2.6

It takes seconds where compressing takes an hour, and reads only the model's config. Every matrix has the recipe's own
codebook, whereas a real run may give some matrices one of its alternatives, and spreads the rates more widely.
"""

import argparse
import bisect
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from harness.common.errors import InputError
from harness.compress import recipe, sizes
from harness.models import families
from harness.models.architecture import Architecture
from harness.models.mixed_matrix import Formats
from harness.storage import source, synthetic
from harness_kernels import WIDTHS


def in_turn(arch: Architecture, shipped: recipe.Recipe, rates: Sequence[float]) -> np.ndarray:
    """Gives the layers the `rates` in turn. Returns indices of `shipped.widths`, [layers, matrices]."""
    if not set(rates) <= set(shipped.widths):
        raise InputError(f"This recipe has the rates {', '.join(map(str, shipped.widths))}. Correct --bits.")
    by_layer = np.resize([shipped.widths.index(bits) for bits in rates], arch.layers)
    return np.repeat(by_layer[:, None], len(arch.matrices), axis=1)


def averaging(arch: Architecture, shipped: recipe.Recipe, bits_per_weight: float) -> np.ndarray:
    """Mixes the two rates on either side of a size, within that size. Returns indices as `in_turn` does."""
    totals, budget = sizes.totals(arch, shipped), bits_per_weight * arch.block_weights / 8
    if not totals[0] <= budget <= totals[-1]:
        least, most = (8 * total / arch.block_weights for total in (totals[0], totals[-1]))
        raise InputError(f"This recipe stores {least:.2f} to {most:.2f} bits per weight. Correct --size.")
    lower = min(bisect.bisect_right(totals, budget), len(totals) - 1) - 1
    step = np.diff(sizes.layer(arch, shipped))[:, lower]
    chosen, spare = np.full(arch.present.shape, lower), budget - totals[lower]
    for layer, matrix in np.random.default_rng(0).permutation(np.argwhere(arch.present)):
        if step[matrix] <= spare:
            chosen[layer, matrix] += 1
            spare -= step[matrix]
    return chosen


def formats(arch: Architecture, shipped: recipe.Recipe, chosen: np.ndarray, embedding_bits: int) -> Formats:
    """Returns the formats that the recipe gives at the `chosen` rates."""
    blocks: list[dict] = [{} for _ in range(arch.layers)]
    for layer, matrix in np.argwhere(arch.present):
        name = list(arch.matrices)[matrix]
        steps = shipped.fitted(arch, name)
        bits = steps.widths(shipped.widths)[chosen[layer, matrix]]
        blocks[layer][name] = (steps.format(bits),) * arch.shapes[name][0]
    return Formats(tuple(blocks), sizes.table_format(embedding_bits))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("--recipe", default="fast")
    rates = parser.add_mutually_exclusive_group()
    rates.add_argument("--bits", type=float, nargs="+", default=[4], help="rates such as 2.5, for the layers in turn")
    rates.add_argument("--size", type=float, help="the blocks' bits per weight, with their scales")
    parser.add_argument("--embedding-bits", type=int, choices=WIDTHS, default=8)
    arguments = parser.parse_args(argv)
    if arguments.out.exists():
        parser.error(f"{arguments.out} exists. Name a new folder.")
    try:
        config, shipped = source.config(arguments.model), recipe.shipped(arguments.recipe)
        arch = families.from_config(config)
        if arguments.size is None:
            chosen = in_turn(arch, shipped, arguments.bits)
        else:
            chosen = averaging(arch, shipped, arguments.size)
    except InputError as error:
        parser.error(str(error))
    arguments.out.mkdir(parents=True)
    (arguments.out / source.CONFIG).write_text(json.dumps(config))
    synthetic.packed(arch, formats(arch, shipped, chosen, arguments.embedding_bits)).save(arguments.out, (), {})
    stored = (sizes.layer(arch, shipped)[np.arange(len(arch.matrices)), chosen] * arch.present).sum()
    print(f"{arguments.out}: {8 * stored / arch.block_weights:.3f} bits per weight")


if __name__ == "__main__":
    main()
