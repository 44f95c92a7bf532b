"""Opens the original and the other models, scores them, and writes the comparison's folder."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path

from harness.common import progress
from harness.common.errors import InputError
from harness.compare import page, result
from harness.data import passages, windows
from harness.data.corpus import Corpus, located
from harness.evaluate.evaluator import Evaluator
from harness.models import families
from harness.models.architecture import Architecture
from harness.peers import opening
from harness.peers.peer import Peer
from harness.pipeline import preflight
from harness.plan import local
from harness.report import Section, as_json, folder, kinds, record, sections
from harness.report.pages import tables
from harness.spec import loading, schema
from harness.spec.schema import Spec
from harness.storage import checkpoint, source
from harness.storage.checkpoint import Checkpoint
from harness.storage.tokenizer import Tokenizer
from harness.workspace import files, outputs, store
from harness.workspace.arrays import retry_on_corruption

RESULT = "comparison.json"
FORMAT_VERSION = 1
_MARKER = ".harness-comparison"
_LOCK = ".harness-lock"


@dataclasses.dataclass(frozen=True, kw_only=True)
class CompareOptions:
    """The flags of `harness compare`."""

    out: Path
    workspace: Path
    revision: str | None = None  # The original's.
    text: str | None = None  # Anything that `c.data.evaluation` takes, but for "self".
    windows: int = 16  # Of that text.
    window: int = 512
    passages: int | None = None  # Of each kind; by default all.
    allow_retrained: bool = False


def compare(original: str, others: Sequence[str], options: CompareOptions) -> Section:
    """Scores `others` against `original`, writes the comparison and returns it. Bad input is refused first."""
    preflight.check_folders(options.out, options.workspace)
    folder.check_marked(options.out, _MARKER, "comparison")
    local.start_jax()
    arch = families.from_config(source.config(original, options.revision))
    text_spec = _text_spec(original, arch, options)
    peers = opening.open_all(others, arch)
    tokenizer = checkpoint.check(original, options.revision)
    with store.open_workspace(options.workspace) as workspace, workspace.running(options.out):
        model = Checkpoint(source.fetch(original, options.revision))
        evaluator = Evaluator.of(workspace, model)
        opening.check_ancestry(peers, evaluator, allow_retrained=options.allow_retrained)
        scored = retry_on_corruption(lambda: _score_models(evaluator, tokenizer, peers, text_spec, options.passages))
        described = {
            "name": original if not source.is_local(original) else opening.public_name(str(model.folder.absolute())),
            "revision": source.revision(original, model.folder),
            "family": arch.family,
            "parameters": arch.parameters,
            "bytes": model.nbytes,
            "sha256": model.digests(workspace),
        }
        head = {"format_version": FORMAT_VERSION, "original": described}
        comparison = head | result.add_comparisons(scored) | {"environment": record.environment()}
        _write(options.out, comparison)
    return comparison


def _text_spec(original: str, arch: Architecture, options: CompareOptions) -> Spec | None:
    """Returns a spec whose evaluation text is `--text`, so that the text is read exactly as a run reads it."""
    if options.text is None:
        return None
    if options.text in ("", schema.SELF):
        raise InputError(
            "--text must name a file, a folder, a pinned text or a data set. Leave it out for the default."
        )
    config = schema.defaults()
    config.model.source = original
    config.data.evaluation = loading.text_name(options.text, Path())
    config.evaluation.windows = options.windows
    config.evaluation.window = min(options.window, arch.rope.context)
    try:
        located(checked := schema.check(config))
    except InputError as error:
        raise InputError(str(error).replace("c.data.evaluation", "--text").replace("c.evaluation.", "--")) from None
    return checked


def _score_models(
    evaluator: Evaluator, tokenizer: Tokenizer, peers: Sequence[Peer], text_spec: Spec | None, per_kind: int | None
) -> Section:
    """Returns the comparison's `text` and `models`."""
    arch = evaluator.checkpoint.arch
    text = None
    described: Section | None = None
    if text_spec:
        corpus = Corpus(
            spec=text_spec, workspace=evaluator.workspace, model=evaluator.checkpoint.folder, vocabulary=arch.vocabulary
        )
        pool = corpus.pool("evaluation")
        text = windows.started(pool[windows.spaced(len(pool), text_spec.evaluation.windows)], corpus.start)
        described = {"name": corpus.name("evaluation"), "sha256": corpus.digest("evaluation")}
        described |= {"windows": len(text), "window": text.shape[1], "notes": corpus.notes()}
        described["tokens_sha256"] = store.array_digest(text)
    held_out = passages.load(tokenizer, arch, per_kind)
    models = []
    for peer in peers:
        for note in peer.notes:
            progress.say(f"{peer.name}: {note}")
        model: Section = {**peer.section(evaluator.workspace), **kinds.section(peer.kind_scores(evaluator, held_out))}
        if text is None:
            models.append(model | {"kl": model["mean_kind_kl"], "kl_interval": model["mean_kind_kl_interval"]})
        else:
            models.append({**model, **sections.on_text(peer.scores(evaluator, text))})
    return {"text": described, "models": models}


def _write(out: Path, comparison: Section) -> None:
    """Writes the JSON, the page and the tables. A comparison that says anything else moves to `earlier/` first."""
    text = as_json(comparison)
    html = page.render(json.loads(text))
    out.mkdir(parents=True, exist_ok=True)
    (out / _MARKER).write_text(f"{FORMAT_VERSION}\n")
    with files.locked(out / _LOCK, lambda: progress.say(f"Another comparison is writing to {out}; waiting for it.")):
        if (path := out / RESULT).is_file() and path.read_bytes() != text.encode():
            destination = outputs.move_to_free_name(path, out / outputs.EARLIER / RESULT)
            progress.say(f"The earlier comparison is kept as {destination}.")
        outputs.write(out, {RESULT: text, folder.PAGE: html})
        tables.write(out, result.tables(comparison))
