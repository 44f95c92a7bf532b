"""Times `harness serve` with one client and with several, and checks that they get the same greedy text.

    python benchmarks/serving.py RUN

Each round streams the same prompts one after another and then all at once, through OpenAI's client on this machine.
A speed is the tokens written over the whole time, prompts and HTTP included. Exits 1 if any text differs.
"""

import argparse
import asyncio
import json
import os
import statistics
import subprocess
import sys
import time

import openai
import psutil

TOPICS = ("rivers", "the first computers", "bread", "a night train", "why leaves are green", "chess", "maps", "Mars")


async def ask(client: openai.AsyncOpenAI, name: str, number: int, tokens: int) -> tuple[str, int]:
    """Prompts differ in length, so that no two sequences are at the same position."""
    prompt = f"Write about {TOPICS[number % len(TOPICS)]}." + " Go on." * number
    stream = await client.chat.completions.create(
        model=name,
        messages=[{"role": "user", "content": prompt}],
        max_tokens=tokens,
        temperature=0,
        stream=True,
        stream_options={"include_usage": True},
        extra_body={"ignore_eos": True},
    )
    *chunks, last = [chunk async for chunk in stream]
    return "".join(chunk.choices[0].delta.content for chunk in chunks), last.usage.completion_tokens


async def measure(url: str, server: psutil.Process, arguments: argparse.Namespace) -> dict:
    client = openai.AsyncOpenAI(base_url=url, api_key=os.environ.get("HARNESS_API_KEY", "none"), max_retries=0)
    name, numbers = (await client.models.list()).data[0].id, range(arguments.clients)
    await ask(client, name, 0, 4)

    async def timed(together: bool) -> tuple[list[str], float, float]:
        began, used = time.perf_counter(), sum(server.cpu_times()[:2])
        asked = (ask(client, name, number, arguments.tokens) for number in numbers)
        texts, counts = zip(*(await asyncio.gather(*asked) if together else [await one for one in asked]), strict=True)
        seconds, cpu_seconds = time.perf_counter() - began, sum(server.cpu_times()[:2]) - used
        return list(texts), sum(counts) / seconds, sum(counts) / cpu_seconds

    rounds = [(await timed(False), await timed(True)) for _ in range(arguments.rounds)]
    await client.close()
    result = {"clients": arguments.clients, "cores": len(server.cpu_affinity()) if sys.platform == "linux" else None}
    for at, unit in ((1, "tokens_per_second"), (2, "tokens_per_server_cpu_second")):
        one, many = ([pair[side][at] for pair in rounds] for side in range(2))
        ratios = [round(b / a, 2) for a, b in zip(one, many, strict=True)]
        speeds = {"one": round(statistics.median(one), 1), "many": round(statistics.median(many), 1)}
        result[unit] = speeds | {"ratio": statistics.median(ratios), "rounds": ratios}
    return result | {"same_text": all(texts == rounds[0][0][0] for pair in rounds for texts, _, _ in pair)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", help="a run or an artifact whose tokenizer has a chat template")
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=256, help="in each reply")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    # With reuse, whichever came second would find its prompts read. Speculation would speed up only the lone client.
    flags = ["--port=0", f"--batch={arguments.clients}", f"--context={arguments.tokens + 512}", "--no-reuse"]
    command = [sys.executable, "-m", "harness", "serve", arguments.run, *flags, "--no-speculation"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            if not (url := server.stdout.readline().strip()):
                return server.wait()
            result = asyncio.run(measure(url, psutil.Process(server.pid), arguments))
        finally:
            server.terminate()
    print(json.dumps(result))
    return 0 if result["same_text"] else 1


if __name__ == "__main__":
    sys.exit(main())
