"""Puts a packed model into a run's folder as its artifact, and deals with the artifact that was there before.

An earlier artifact is deleted only if the workspace can rebuild it. If not, it moves to `earlier/`, with its report.
Files that the user added stay in `artifact/`, and files that the user edited move to `earlier/`.
"""

import os
import shutil
from pathlib import Path

from harness import progress
from harness.compress.compressed import Compressed
from harness.compress.job import Job
from harness.errors import InputError
from harness.models import artifact, artifact_files, seal
from harness.models.seal import Seal
from harness.report import folder
from harness.workspace import files, inputs, outputs, store


def ship(one: Compressed, out: Path, early: Compressed | None = None) -> str:
    """Writes the artifact unless it is there and whole. Returns its digest. `early` is the run's first artifact."""
    path, job = out / folder.ARTIFACT, one.job
    _finish_replacing(out, job)
    key = store.key("artifact", artifact.FORMAT_VERSION, one.key, one.design.recipe, job.arch.shards)
    digest = job.workspace.recall(key)
    if digest and _reuse(path, digest, job):
        _note_shipped(one, digest, path, early)
        return digest
    with files.partial_folder(path) as partial:
        digest = _save(one, partial)
        job.workspace.revise(key, digest)
        _note_shipped(one, digest, partial, early)
        if _reuse(path, digest, job):
            return digest
        folder.retract(out, unless_of=digest)
        if os.path.lexists(path):
            path.rename(files.displaced(path))
        partial.rename(path)
    _finish_replacing(out, job)
    return digest


def has_shipped(early: Compressed, out: Path) -> bool:
    """Whether the folder holds this early artifact, or one that took its place."""
    path = out / folder.ARTIFACT
    return (path / artifact.MANIFEST).is_file() and bool(early.job.workspace.recall(_descent(early, path)))


def _descent(early: Compressed, path: Path) -> store.Key:
    return store.key("descent", 1, early.key, files.file_digest(path / artifact.MANIFEST))


def _sources_key(job: Job, digest: str) -> store.Key:
    """The key of the entries that an artifact was made of. Only a job with the same model and texts finds them."""
    return job.key("artifact-sources", 1, job.search, digest)


def _note_shipped(one: Compressed, digest: str, path: Path, early: Compressed | None) -> None:
    facts: dict[store.Key, object] = {_sources_key(one.job, digest): [*one.blocks, one.ends]}
    one.job.workspace.remember(facts | ({_descent(early, path): True} if early else {}))


def _save(one: Compressed, path: Path) -> str:
    """Writes the artifact into an empty folder, and returns its digest."""
    checkpoint = one.job.checkpoint
    originals = checkpoint.digests(one.job.workspace)
    about = {"recipe": one.design.recipe.model_dump(mode="json"), "original_sha256": originals}
    about |= {"cache_recipe": one.cache.recipe.model_dump(mode="json")} if one.cache else {}
    written = one.model().save(path, checkpoint.support_files, about)
    for name in map(artifact_files.support_name, checkpoint.support_files):
        if written.sha256[name] != originals[name]:
            raise inputs.ChangedError(checkpoint.folder / name)
    return written.digest


def _reuse(path: Path, digest: str, job: Job) -> bool:
    """Returns whether the folder has this artifact, with at most such edits of its settings as loading allows.

    If it has the right weights, what it lacks is restored: a config or tokenizer file, or the seal. An earlier release
    wrote no seal, and hard-linked the weights to the workspace's.
    """
    try:
        if (written := seal.inferred(path)).digest != digest:
            return False
        _unshare(path)
        for original in job.checkpoint.support_files:
            if not os.path.lexists(path / artifact_files.support_name(original)):
                artifact_files.copy_support(original, path)
        whole = Seal(sha256=written.sha256, crc32c=seal.checksums(path), config=job.checkpoint.config)
        if _as_written(path) != whole:
            seal.write(path, whole)
        artifact.check(path)
    except InputError:
        return False
    return True


def _is_intact(path: Path, digest: str) -> bool:
    return path.is_dir() and seal.digest(path) == digest


def _unshare(path: Path) -> None:
    for name in artifact_files.weights(path):
        files.unshare(path / name)


def _finish_replacing(out: Path, job: Job) -> None:
    """Deals with the artifact that a new one has displaced. A kill may have cut that short before."""
    path = out / folder.ARTIFACT
    if not os.path.lexists(old := files.displaced(path)):
        return
    if not os.path.lexists(path):
        old.rename(path)
        return
    if not old.is_symlink():
        _carry_over(old, path)
    written = _as_written(old)
    place = folder.earlier_artifact(out, written.digest if written else None)
    if written and not old.is_symlink() and _can_rebuild(written.digest, job):
        outcome = "The workspace can rebuild the earlier one."
    elif written and not old.is_symlink() and _is_intact(place, written.digest):
        outcome = f"The earlier one is kept as {place}."
    else:
        _unshare(old)
        kept = outputs.move_to_free_name(old, place)
        progress.say(f"Replaced {path}. The earlier one is kept as {kept}; delete it if you do not need it.")
        return
    if changed := _remove_unchanged(old, written):
        kept = outputs.move_to_free_name(old, place.with_suffix(".changed"))
        outcome += f" Files that had been changed are kept in {kept}: {_listed(changed)}."
    progress.say(f"Replaced {path}. {outcome}")


def _carry_over(old: Path, new: Path) -> None:
    """Moves the user's own files into the new artifact."""
    names = [name for name in artifact_files.users(old) if not os.path.lexists(new / name)]
    for name in names:
        outputs.move_to_free_name(old / name, new / name)
    if names:
        progress.say(f"Your files stay in {new}, beside the new weights: {_listed(names)}.")


def _as_written(path: Path) -> Seal | None:
    try:
        return seal.read(path) or seal.inferred(path)
    except InputError:
        return None


def _can_rebuild(digest: str, job: Job) -> bool:
    entries = job.workspace.recall(_sources_key(job, digest))
    return bool(entries) and all(map(job.workspace.has, entries))


def _remove_unchanged(path: Path, written: Seal) -> list[str]:
    """Removes the files that are as harness wrote them, and the folder if that is all. Returns the others' names."""
    names = set(artifact_files.everything(path)) - {seal.SEAL}
    found = seal.hashes(path, (name for name in names & written.sha256.keys() if (path / name).is_file()))
    unchanged = {name for name, sha256 in found.items() if sha256 == written.sha256[name]}
    for name in unchanged:
        (path / name).unlink()
        files.remove_empty_parents(path / name, path)
    (path / seal.SEAL).unlink(missing_ok=True)
    if names == unchanged:
        shutil.rmtree(path)
    return sorted(names - unchanged)


def _listed(names: list[str], most: int = 5) -> str:
    return ", ".join(sorted(names)[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
