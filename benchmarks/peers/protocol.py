"""Protocol W for other tools: the windows, the count of bits and the score, with transformers alone."""

import argparse
import json
import math
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase


class Stored(NamedTuple):
    """A compressed matrix: the values it decodes to, and all the bits that decoding reads."""

    values: torch.Tensor
    bits: int


# Takes the arguments and a model that it may ruin; returns the blocks' matrices, by parameter name.
Compressor = Callable[[argparse.Namespace, PreTrainedModel], dict[str, Stored]]


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def existing(text: str) -> Path:
    if not Path(text).exists():
        raise argparse.ArgumentTypeError(f"{text} does not exist")
    return Path(text)


def vacant(text: str) -> Path:
    if Path(text).exists() and (not Path(text).is_dir() or any(Path(text).iterdir())):
        raise argparse.ArgumentTypeError(f"{text} exists and is not an empty folder")
    return Path(text)


def parser(description: str, *, calibrated: bool = True, grouped: bool = True) -> argparse.ArgumentParser:
    p = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    p.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a hub name or a folder")
    p.add_argument("--window", type=positive, default=512, help="tokens in a window")
    p.add_argument("--evaluation", type=Path, nargs="+", default=[Path("wiki.test.raw")], help="texts to score")
    p.add_argument("--evaluation-windows", type=positive, default=16, help="windows of each scored text")
    p.add_argument("--save", type=vacant, help="a new folder for the decoded model and its peer.json")
    if calibrated:
        p.add_argument("--calibration", type=existing, default="wiki.valid.raw", help="the text to calibrate on")
        p.add_argument("--calibration-windows", type=positive, default=64, help="windows of that text")
    if grouped:
        p.add_argument("--bits", type=int, choices=(2, 3, 4, 8), default=4, help="bits in a code")
        p.add_argument("--group", type=positive, default=64, help="weights that share a scale and a zero point")
    return p


def load(source: str, dtype: torch.dtype = torch.float32) -> PreTrainedModel:
    return AutoModelForCausalLM.from_pretrained(source, dtype=dtype).eval()


def checkpoint_dtype(source: str) -> torch.dtype:
    return AutoConfig.from_pretrained(source).dtype or torch.float32


def save(args: argparse.Namespace, model: PreTrainedModel, name: str, bits_per_weight: float) -> None:
    """Writes a peer's folder, with the original checkpoint's tensor names and shapes."""
    model.save_pretrained(args.save)
    AutoTokenizer.from_pretrained(args.model).save_pretrained(args.save)
    # Written last, so a folder that has this file is whole.
    (args.save / "peer.json").write_text(json.dumps({"name": name, "bits_per_weight": bits_per_weight}) + "\n", "utf-8")


def prompt_start(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Returns the tokens that the tokenizer puts before every text: BOS for Llama and Mistral, and none for Qwen."""
    probe = tokenizer("a", return_special_tokens_mask=True)
    return probe.input_ids[: probe.special_tokens_mask.index(0)]


def windows(tokenizer: PreTrainedTokenizerBase, text: Path, length: int, count: int) -> torch.Tensor:
    """Returns `count` evenly spaced windows of a text as rows of tokens, or all its windows if it has fewer.

    If the tokenizer puts BOS before a text, each window begins with it too, and loses its last token, as in harness.
    """
    if not text.is_file():
        sys.exit(f"{text} is not a file.")
    tokens = tokenizer.encode(text.read_text("utf-8"), add_special_tokens=False, verbose=False)
    total = len(tokens) // length
    if total == 0:
        sys.exit(f"{text} has {len(tokens)} tokens, and a window needs {length}.")
    if total < count:
        print(f"{text} has only {total} of the {count} windows asked for.", file=sys.stderr)
        count = total
    start = prompt_start(tokenizer)
    rows = [tokens[i * total // count * length :][:length] for i in range(count)]
    return torch.tensor([row if row[:1] == start[:1] else (start + row)[:length] for row in rows])


def calibration(args: argparse.Namespace, tokenizer: PreTrainedTokenizerBase) -> torch.Tensor:
    """Returns the calibration windows, and corrects their number in `args`, which the result repeats."""
    rows = windows(tokenizer, args.calibration, args.window, args.calibration_windows)
    args.calibration_windows = len(rows)
    return rows


def matrices(model: PreTrainedModel) -> dict[str, torch.nn.Parameter]:
    """Returns the blocks' matrices. As in harness, routers are not among them."""
    return {
        name: weight
        for name, weight in model.named_parameters()
        if ".layers." in name and weight.ndim > 1 and not name.endswith((".router.weight", ".gate.weight"))
    }


def linears(model: PreTrainedModel, group: int) -> dict[str, torch.nn.Linear]:
    """Returns the layer that holds each of the blocks' matrices, by the matrix's name."""
    layers = {name: model.get_submodule(name.rpartition(".")[0]) for name in matrices(model)}
    for name, layer in layers.items():
        if not isinstance(layer, torch.nn.Linear):
            sys.exit(f"{name} is not in a linear layer: this script takes dense models only.")
        if layer.in_features % group:
            sys.exit(f"Groups of {group} do not divide the rows of {name}, which have {layer.in_features} weights.")
    return layers


@torch.no_grad()
def score(original: PreTrainedModel, compressed: PreTrainedModel, rows: torch.Tensor) -> dict[str, float | None]:
    """Returns the mean KL(original || compressed) a predicted token, its error over windows, and the perplexities."""
    kl, loss, original_loss = torch.zeros(3, len(rows), dtype=torch.float64)
    for i, row in enumerate(rows):
        log_p, log_q = (m(row[None], use_cache=False).logits[0, :-1].log_softmax(-1) for m in (original, compressed))
        kl[i] = torch.linalg.vecdot(log_p.exp(), log_p - log_q).mean()
        loss[i] = torch.nn.functional.nll_loss(log_q, row[1:])
        original_loss[i] = torch.nn.functional.nll_loss(log_p, row[1:])
    return {
        "windows": len(rows),
        "kl": round(kl.mean().item(), 6),
        "kl_standard_error": round(kl.std().item() / math.sqrt(len(rows)), 6) if len(rows) > 1 else None,
        "perplexity": round(loss.mean().exp().item(), 3),
        "original_perplexity": round(original_loss.mean().exp().item(), 3),
    }


def run(tool: str, version: str, args: argparse.Namespace, compress: Compressor, variant: str | None = None) -> None:
    """Compresses, saves if asked, scores and prints one JSON line. Whatever the tool prints goes to standard error.

    `variant` follows the tool's name in peer.json; by default it gives the bits and the group.
    """
    if args.save:
        try:
            args.save.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            sys.exit(f"Cannot make {args.save}: {error.strerror}.")
    with os.fdopen(os.dup(1), "w") as output:
        os.dup2(2, 1)
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        texts = {str(text): windows(tokenizer, text, args.window, args.evaluation_windows) for text in args.evaluation}
        model = load(args.model)
        if not (names := set(matrices(model))):
            sys.exit(f"{args.model} has no blocks named `layers`.")
        start = time.perf_counter()
        stored = compress(args, model)
        seconds = time.perf_counter() - start
        if names != stored.keys():
            sys.exit(f"{tool} did not compress exactly the blocks' matrices: {sorted(names ^ stored.keys())}")

        bits, weights = sum(s.bits for s in stored.values()), sum(s.values.numel() for s in stored.values())
        bits_per_weight = round(bits / weights, 4)

        # The scored model is a fresh one, so it differs from the original only by what was counted.
        del model
        model = load(args.model, checkpoint_dtype(args.model) if args.save else torch.float32)
        for name, weight in matrices(model).items():
            weight.data = stored.pop(name).values.detach().to(weight.dtype)
        if args.save:
            save(args, model, f"{tool} {variant or f'{args.bits}-bit g{args.group}'}", bits_per_weight)
            del model
            model = load(str(args.save))
        original = load(args.model)
        result = {
            "tool": tool,
            "version": version,
            "settings": vars(args) | {"threads": torch.get_num_threads()},
            "bits_per_weight": bits_per_weight,
            "evaluation": {text: score(original, model, rows) for text, rows in texts.items()},
            "seconds": round(seconds, 1),
        }
        print(json.dumps(result, default=str), file=output)
