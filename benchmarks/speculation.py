"""Times decoding with and without speculation, and checks that the greedy text is the same.

    python benchmarks/speculation.py RUN [--draft RUN]

One kind of prompt has the model edit code, and the other is chat. Each prompt is answered both ways in turn, and only
the time after the first token counts. It prints one JSON line, and exits with 1 if any text differs.
"""

import argparse
import colorsys
import dataclasses
import inspect
import json
import sys
import textwrap
import time
from pathlib import Path

from harness.serve.engine import Engine
from harness.serve.generation_request import GenerationRequest
from harness.serve.model import StoredModel

EDITS = (
    (colorsys.rgb_to_hsv, "Rename the variable maxc to brightest"),
    (colorsys.hsv_to_rgb, "Add type annotations to the arguments"),
    (textwrap.indent, "Rename the argument prefix to margin"),
)
PROMPTS = {
    "editing": [
        f"{edit}, and give the whole function again.\n\n```python\n{inspect.getsource(function)}```"
        for function, edit in EDITS
    ],
    "chat": [
        "Why are leaves green?",
        "Plan a weekend in a city that I have never been to, on little money.",
        "What is the difference between a process and a thread?",
    ],
}


def decoded(engine: Engine, generation: GenerationRequest) -> tuple[str, int, float]:
    """Returns a reply's text, and the tokens and seconds that it took once its prompt had been read."""
    engine.submit([generation])
    while not (events := engine.step()):
        pass
    began = time.perf_counter()
    early = len(events)
    while engine.is_busy:
        events += engine.step()
    return "".join(event.text for event in events), len(events) - early, time.perf_counter() - began


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path, help="a run whose tokenizer has a chat template")
    parser.add_argument("--draft", type=Path)
    parser.add_argument("--tokens", type=int, default=192, help="the most in each reply")
    arguments = parser.parse_args()

    model = StoredModel(arguments.run, draft=arguments.draft).load(slots=1, context=1024)
    if not (speculator := model.speculator):
        parser.error("this run does not speculate unless it has a --draft")
    model.compile()
    engines = dataclasses.replace(model, speculator=None).engine(), model.engine()
    result = {}
    for kind, prompts in PROMPTS.items():
        before = dataclasses.replace(speculator.tally)
        pairs = []
        for text in prompts:
            prompt = model.encoder.chat([{"role": "user", "content": text}])
            generation = GenerationRequest(prompt=prompt, limit=arguments.tokens, continues=False)
            pairs.append([decoded(engine, generation) for engine in engines])
        plain, guessing = (
            sum(reply[1] for reply in way) / sum(reply[2] for reply in way) for way in zip(*pairs, strict=True)
        )
        result[kind] = {
            "plain_tokens_per_second": plain,
            "tokens_per_second": guessing,
            "ratio": guessing / plain,
            "ratio_by_prompt": [first[2] / first[1] * second[1] / second[2] for first, second in pairs],
            "checked": speculator.tally.checked - before.checked,
            "accepted": speculator.tally.accepted - before.accepted,
            "same_text": all(first[0] == second[0] for first, second in pairs),
        }
    print(json.dumps(result))
    return 0 if all(figures["same_text"] for figures in result.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
