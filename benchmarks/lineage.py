"""A spec's search by itself, judged by the proxy alone: how `moe-salient-aq-0.1` and `q-enhance`'s cache were made.

    python benchmarks/lineage.py SPEC --config.search.start=moe-start --config.search.evaluations=60 > lineage.json

It prints the best recipe, its story, and the candidates that it descends from; the cache's are under `cache`. Nothing
is packed, so every KL in it is predicted.
"""

import argparse
import json

import setting

from harness.evolve import hill_climbing
from harness.evolve.graph import knowledge
from harness.report import Section
from harness.report import search as search_section


def _summary(search: Section) -> Section:
    ancestors = [
        {key: candidate.get(key) for key in ("number", "parents", "changes", "reason")}
        | {"predicted_kl": candidate["metrics"]["predicted_kl"]}
        for candidate in (search["candidates"][number] for number in search["lineage"])
    ]
    recipe = search["candidates"][search["winner"]]["recipe"]
    return {key: search[key] for key in ("evaluations", "winner", "story")} | {"recipe": recipe, "lineage": ancestors}


def main() -> None:
    with setting.opened(argparse.ArgumentParser(description=__doc__, allow_abbrev=False)) as found:
        spec = found.plan.spec
        with found.search(f"lineage-{spec.seed}", knowledge.shipped(), spec.seed) as search:
            search.run(spec.search.evaluations)
            section = search_section.section(search, search.finalists()[0].number)
    summary = _summary(section)
    if caches := found.caches.search:
        its = search_section.of_caches(caches)
        recipe = hill_climbing.best(caches.candidates).proposed.model_dump(mode="json")
        summary["cache"] = {"evaluations": its["evaluations"], "recipe": recipe, "lineage": its["lineage"]}
    print(json.dumps(summary, indent=1))


if __name__ == "__main__":
    main()
