"""Summarizes a plan and a report in a few lines, for the terminal."""

from harness.common.quantities import format_duration, format_size
from harness.plan.machine import THIS_MACHINE
from harness.plan.work import DOWNLOAD_RATE
from harness.report import AnySection, answers, kinds
from harness.report.pages import wording
from harness.report.pages.tables import Number
from harness.report.schema.claims import ClaimResult
from harness.report.schema.method import Experts
from harness.report.schema.plan import Rehearsal
from harness.report.schema.run import MeasuredReport, RunReport
from harness.report.schema.search import SearchSection
from harness.report.schema.tasks import Tasks

PARTS = {"weights": "weights", "kv_cache": "KV cache", "activations": "activations", "overhead": "runtime"}


def _table(rows: list[tuple[str, str]]) -> list[str]:
    return [f"{name:<12}{value}" for name, value in rows]


def _decoding(plan: AnySection) -> str:
    source = "measured rates" if plan["rates"] == "measured" else "assumed rates (`harness bench` on it measures them)"

    def speed(key: str, unit: str = "") -> str:
        ends = plan.get(f"{key}_range")
        return f"{plan[key]:,.0f}{unit}" + (f" ({ends[0]:,.0f} to {ends[1]:,.0f})" if ends else "")

    return (
        f"{speed('decode_tokens_per_second', ' tokens/s')} at first and {speed('half_context_tokens_per_second')} "
        f"with the context half full, from the device's {source}"
    )


def _verdict(plan: AnySection) -> str:
    """Says whether the packed model fits the hardware, and whether the run that makes it can be done."""
    if not plan["result_fits"]:
        return "no"
    bits = f"at up to {plan['bits_per_weight']:.2f} bits per weight"
    if plan["run_needs"]:
        return f"no: the result would, {bits}, but the run needs {_run_needs(plan)}"
    if plan["run_fits"] is None:
        return f"cannot tell: the result does, {bits}, but whether the run does depends on c.hardware.kind"
    if plan["run_on"] != THIS_MACHINE:
        needs_texts = any("c.data." in assumption for assumption in plan["run_assumes"])
        condition = " if you name its texts" if needs_texts else ""
        return f"yes, {bits}; the run fits {plan['run_on']}{condition}, but not this machine"
    return f"yes, {bits}; the run fits this machine"


def _run_needs(plan: AnySection) -> str:
    return ". It also needs ".join(plan["run_needs"])


def refusal(plan: AnySection) -> str:
    """Says why a plan does not fit, and what to change."""
    options = "".join(f"\n  {option}" for option in plan["nearest"])
    if plan["result_fits"]:
        return f"The run cannot be done: it needs {_run_needs(plan)}. Any one of these would work:{options}"
    needed = format_size(plan["device_bytes"][0])
    allowed = format_size(plan["capacity_bytes"])
    if plan["rates"] == "assumed" and "decode_speed" in options:
        options += "\nThe device's speed is assumed. `harness bench` on it, with this --workspace, measures it."
    if plan["run_needs"]:
        options += f"\nWhatever the budget, the run that makes the model also needs {_run_needs(plan)}."
    cache = f", {plan['kv_bits']:.2f} per cached value," if plan["kv_bits"] < 16 else ""
    return (
        f"The budget is impossible. At its smallest the model has {plan['bits_per_weight']:.2f} bits per weight{cache} "
        f"and needs {needed} on each device, of {allowed} allowed, and decodes "
        f"{plan['half_context_tokens_per_second']:,.0f} tokens/s. Any one of these would work:{options}"
    )


def _run_cost(plan: AnySection) -> str:
    """Says what a run takes. One that cannot be done gets no time."""
    room = f"{format_size(plan['disk_bytes'])} of disk and {format_size(plan['host_bytes'])} of host memory"
    if plan["card_bytes"]:
        room = f"{format_size(plan['card_bytes'])} on each GPU, {room}"
    if not plan["run_fits"]:
        return f"on {plan['run_on']} it would need {room}"
    time = format_duration(plan["seconds"])
    if plan["download_seconds"] >= 60:
        time += f" ({format_duration(plan['download_seconds'])} to download, at {DOWNLOAD_RATE / 1e6:.0f} MB/s)"
    return f"on {plan['run_on']}: {time}, {room}"


def of_rehearsal(rehearsal: Rehearsal, plan: AnySection) -> str:
    """Says what the dry run measured, and what the run takes at that pace."""
    measured = (
        f"In the rehearsal a layer took {format_duration(rehearsal['layer_seconds'])}, {rehearsal['pace']:.2f} times "
        f"the prediction, and decoding was {rehearsal['decoding_error']:.2%} off the reference."
    )
    time = format_duration(plan["seconds"])
    return f"{measured} At that pace the run takes {time}, with {plan['evaluations']} evaluations."


def _published(published: AnySection) -> str:
    """Says how a quantized checkpoint stores its language model, and how much of that is kept."""
    schemes = " and ".join(f"{share:.1%} in {name}" for name, share in published["schemes"].items())
    kept = f"; {published['kept']:.1%} keep their codes" if published["kept"] else ""
    size = f"{format_size(published['bytes'])}, at {published['bits_per_weight']:.2f} bits per weight"
    return f"{size}, with {schemes}{kept}"


def _weights(plan: AnySection) -> str:
    cut = plan["memory_cut"]
    return f"{abs(cut):.1%} {'larger' if cut < 0 else 'smaller'} than the original's"


def of_plan(plan: AnySection) -> str:
    """Returns the text that `harness plan` prints."""
    parts = ", ".join(f"{PARTS[name]} {format_size(size)}" for name, size in plan["parts_bytes"].items())
    used = format_size(plan["device_bytes"][0])
    capacity = format_size(plan["capacity_bytes"])
    rows = [
        ("Model", f"{plan['parameters']:,} parameters"),
        *([("Published", _published(plan["published"]))] if "published" in plan else []),
        (
            "Hardware",
            f"{len(plan['device_bytes'])} x {plan['device']}, context {plan['context']}, batch {plan['batch']}",
        ),
        ("Fits", _verdict(plan)),
        *(("Or" if n else "Change", change) for n, change in enumerate(plan["nearest"]) if plan["result_fits"]),
        *(("Assumes", assumption) for assumption in plan["run_assumes"]),
        *([("Loads in", ", ".join(plan["runtimes"]))] if "runtimes" in plan else []),
        ("Bits", ", ".join(f"{name} {bits:.2f}" for name, bits in plan["bits_by_class"].items())),
        ("Weights", _weights(plan)),
        *([("Cache", f"packed, at {plan['kv_bits']:.2f} bits per value")] if plan["kv_bits"] < 16 else []),
        ("Memory", f"{used} of {capacity} on each device ({parts})"),
        ("Decoding", _decoding(plan)),
        ("A run", _run_cost(plan)),
        *(("Missing", f"here the run needs {need}") for need in plan["missing"] if need not in plan["run_needs"]),
        *([("Instead", f"{plan['instead']} suits this machine")] if plan["instead"] else []),
        *(("Note", note) for note in plan["notes"]),
    ]
    return "\n".join(["Plan (every figure is predicted)", *_table(rows)])


def _proposer(name: str, search: SearchSection) -> str:
    counts = search["proposers"][name]
    llm = search["llm"]
    line = f"{name}: {counts['proposed']} proposed, {counts['advanced']} advanced, {counts['failed']} failed"
    if kinds := "; ".join(f"{count} because {kind}" for kind, count in counts["failures"].items()):
        line += f" ({kinds})"
    return f"{line}; {llm['tokens']:,} tokens in {llm['requests']} requests" if name == "llm" else line


def _experts(experts: Experts) -> str:
    routes = f"{experts['routing_agreement']:.1%} of routes as in the original"
    return f"{routes}; {len(experts['protected'])} protected, {len(experts['pruned'])} pruned"


def _accuracies(tasks: Tasks) -> str:
    return ", ".join(f"{model['name']} {model['mean']:.2%}" for model in tasks["models"])


def _long_context(report: MeasuredReport) -> list[tuple[str, str]]:
    rows = []
    if cache := report.get("cache"):
        packed, unpacked = format_size(cache["bytes"]), format_size(cache["unpacked_bytes"])
        speed = f"; when full it decodes {cache['decoding']['ratio']:.2f} times as fast" if cache["decoding"] else ""
        rows.append(("Cache", f"{packed} at {cache['context']:,} tokens, against {unpacked} at 16 bits{speed}"))
    if long := report.get("long_context"):
        models = ", ".join(f"{model['name']} {model['last_quarter_kl']:.4f}" for model in long["models"])
        rows.append(("Long KL", f"{models}, over the last quarter of {long['window']:,} tokens"))
    if retrieval := report.get("retrieval"):
        rows.append(("Retrieval", ", ".join(f"{m['name']} {m['exact_match']:.1%}" for m in retrieval["models"])))
    return rows


def _claim(claim: ClaimResult) -> str:
    return f"{claim['name']} ({claim['scope']}): {claim['verdict']}. {wording.of_claim(claim['measured'] or '')}"


def of_report(report: RunReport) -> str:
    """Returns the text that `harness run` prints at its end."""
    if report["status"] == "planned":
        ending = "This machine cannot do the run, so nothing was downloaded or measured."
        return f"{of_plan(report['plan'])}\n{ending}"
    size = report["size"]
    quality = report["quality"]
    speed = report["speed"]
    search = report["search"]
    sizes = f"{format_size(size['original_bytes'])} -> {format_size(size['artifact_bytes'])}"
    kl = Number(quality["kl"], quality["kl_interval"], ".4f")
    rate = speed["decode_tokens_per_second"]
    decoding = "not timed" if rate is None else f"{rate:.0f} tokens/s on the {speed['backend']} kernels"
    if speed["float32_ratio"]:
        decoding += f", {speed['float32_ratio']:.1f} times float32"
    if speed.get("bandwidth_share"):
        decoding += f", {speed['bandwidth_share']:.0%} of the memory's limit"
    winner = f"candidate {search['winner']} won" if search["winner"] else "the starting recipe won"
    rows = [
        *kinds.summary_rows(quality),
        *([("Answers", answers.sentence(quality["answers"]))] if "answers" in quality else []),
        ("Size", f"{sizes}, {size['bits_per_weight']:.3f} bits per weight"),
        *([("Published", _published(report["plan"]["published"]))] if "published" in report["plan"] else []),
        *([("Carried", f"{format_size(size['carried_bytes'])} more, for exports")] if "carried_bytes" in size else []),
        ("KL", f"{kl}; {quality['other']['kl']:.4f} on other text"),
        ("Perplexity", f"{quality['perplexity']:.2f}, against the original's {quality['original_perplexity']:.2f}"),
        *(
            ("Baseline", f"{rival['name']}: KL {rival['kl']:.4f} at {rival['bits_per_weight']:.3f} bits")
            for rival in (*report["baselines"], *report.get("peers", ()))
        ),
        *([("Accuracy", _accuracies(report["tasks"]))] if "tasks" in report else []),
        *_long_context(report),
        *(("Claim", _claim(claim)) for claim in report["claims"] if claim["measured"]),
        *([("Experts", _experts(report["experts"]))] if "experts" in report else []),
        ("Decoding", decoding),
        (
            "Search",
            f"{search['evaluations']} evaluations ({search['reused']} reused); {winner}"
            if search["evaluations"]
            else "none",
        ),
        *(("Proposer", _proposer(name, search)) for name in search["proposers"]),
        *(("Note", note) for note in report["notes"]),
    ]
    return "\n".join(_table(rows))
