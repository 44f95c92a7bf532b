"""Puts a packed model into a run's folder, as its artifact."""

from pathlib import Path

from harness.compress.compressed import Compressed
from harness.models import artifact
from harness.report import folder
from harness.workspace import files, store


def ship(one: Compressed, out: Path, early: Compressed | None = None) -> str:
    """Writes the artifact unless it is there and whole. Returns its digest. `early` is the run's first artifact."""
    path, job, recipe = out / folder.ARTIFACT, one.job, one.design.recipe
    workspace = job.workspace

    def write() -> str:
        with files.building(path) as partial:
            about = {"recipe": recipe.model_dump(mode="json"), "original_sha256": job.checkpoint.digests(workspace)}
            about |= {"cache_recipe": one.cache.recipe.model_dump(mode="json")} if one.cache else {}
            one.model().save(partial, job.checkpoint.support_files, about, list(map(workspace.path, one.blocks)))
            if early:
                workspace.remember({_descent(early, partial): True})
            folder.retract(out)
        return files.folder_digest(path)

    key = store.key("artifact", artifact.FORMAT_VERSION, one.key, recipe, job.arch.shards)
    if (expected := workspace.recall(key)) is None:
        return workspace.fact(key, write)
    return expected if files.folder_digest(path) == expected else write()


def has_shipped(early: Compressed, out: Path) -> bool:
    """Whether the folder holds this early artifact, or one that took its place."""
    path = out / folder.ARTIFACT
    return (path / artifact.MANIFEST).is_file() and bool(early.job.workspace.recall(_descent(early, path)))


def _descent(early: Compressed, path: Path) -> store.Key:
    return store.key("descent", 1, early.key, files.file_digest(path / artifact.MANIFEST))
