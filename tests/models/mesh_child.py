"""Runs artifacts on virtual CPU devices, which JAX can only be given as it starts.

    python tests/models/mesh_child.py FOLDER ...

Each folder has `artifact/` and `tokens.npy`, and gets `results.npz`.
"""

import sys
from pathlib import Path

import jax
import numpy as np

from harness.evaluate import quality
from harness.models import artifact, loading
from harness.models.generation import Generator

DEVICES = 4
PROMPT = 9


def results(folder):
    model, tokens = artifact.load(folder / "artifact"), np.load(folder / "tokens.npy")
    decoder = model.decoder()
    generator = Generator(decoder, tokens.shape[1], len(tokens))
    logits = [generator.start(tokens[:, :PROMPT]), *map(generator.step, tokens.T[PROMPT:])]
    return model, decoder, tokens, np.stack(logits, 1)


def main(folders):
    jax.config.update("jax_num_cpu_devices", DEVICES)
    loading._RUN_BYTES = 60_000  # So that stacks arrive in several runs, as large ones do.
    for number, folder in enumerate(map(Path, folders)):
        model, decoder, tokens, logits = results(folder)
        found = {
            "logits": logits,
            "devices": decoder.mesh.size,
            "weight_bytes": sum(a.addressable_shards[-1].data.nbytes for a in jax.tree.leaves(decoder)),
            "cache_bytes": sum(a.addressable_shards[-1].data.nbytes for a in decoder.empty_cache(1, 128)),
        }
        if number == 0:
            reference = np.zeros((*tokens.shape, model.arch.hidden), np.float32)
            found["loss"] = quality.score(decoder, model.bound_ends(), reference, tokens, "Scoring")["loss"]
        np.savez(folder / "results.npz", **found)


if __name__ == "__main__":
    main(sys.argv[1:])
