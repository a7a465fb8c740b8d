"""thinkgate against a peer on the same weights. Both get the same requests, in turns, so that drift hits both.

    python -m benchmarks.race PEER_URL --questions gsm8k.jsonl --clients 1 8 -- MODEL --draft self
    python -m benchmarks.race PEER_URL --job extract -- MODEL --draft SMALL_MODEL
    python -m benchmarks.race --plot race.png first.json second.json

Words after `--` go to `thinkgate serve`. `solve` thinks about a line's "question" for up to 128 tokens and then
gives {"answer": N}. `extract` turns a short order into JSON, with thinking off. One request warms each server
first. With one client, speed is tokens a second after the first token, and with more, over the whole job.
"""

import argparse
import asyncio
import json
import random
import statistics
import sys
import time
from pathlib import Path

import httpx
import jsonschema
import psutil

from benchmarks.model_server import serving
from thinkgate.server.bench.load import stream_reply

SAMPLING = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0, "max_tokens": 288}
STRING, INTEGER = {"type": "string"}, {"type": "integer"}


def closed_object(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


def solve(number, questions):
    budget = {"thinking_token_budget": 128, "thinking_budget_tokens": 128}  # The second is llama.cpp's.
    return questions[number % len(questions)], closed_object(answer=INTEGER), budget


def extract(number, _):
    rng = random.Random(number)
    goods = rng.sample(
        ["brass hinges", "wool blankets", "ink pads", "clay pots", "bike pumps", "jam jars"], 3
    )
    listed = ", ".join(f"{rng.randint(2, 99)} {name}" for name in goods)
    buyer, town = (
        rng.choice(["Pine Hotel", "Old Forge", "Kestrel Books"]),
        rng.choice(["Turin", "Ghent", "Cork"]),
    )
    text = (
        f"Turn this into JSON.\n{buyer} in {town} wants {listed}, {rng.choice(['urgently', 'in no hurry'])}."
    )
    items = {"type": "array", "items": closed_object(product=STRING, quantity=INTEGER), "maxItems": 5}
    schema = closed_object(buyer=STRING, town=STRING, items=items, urgent={"type": "boolean"})
    return text, schema, {"chat_template_kwargs": {"enable_thinking": False}}


async def ask(http, job, number):
    text, schema, fields = job(number)
    body = {"messages": [{"role": "user", "content": text}], "seed": number, **SAMPLING, **fields}
    body["response_format"] = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    sample, answer = await stream_reply(
        http, body | {"stream": True, "stream_options": {"include_usage": True}}
    )
    return sample, answer is not None and jsonschema.Draft202012Validator(schema).is_valid(json.loads(answer))


async def heat(url, job, numbers):
    """These requests at once. Returns tokens a second, the median first token, and the valid answers."""
    async with httpx.AsyncClient(base_url=url, timeout=None, trust_env=False) as http:
        start = time.perf_counter()
        samples, valid = zip(*await asyncio.gather(*(ask(http, job, n) for n in numbers)), strict=True)
        speed = sum(sample.tokens for sample in samples) / (time.perf_counter() - start)
    if len(samples) == 1:
        speed = (samples[0].tokens - 1) / (samples[0].total - samples[0].first_token)
    return speed, statistics.median(sample.first_token for sample in samples), sum(valid)


def race(urls, job, clients, rounds, first):
    heats = {url: [] for url in urls}
    for turn in range(rounds):
        numbers = range(first + turn * clients, first + (turn + 1) * clients)
        for url in urls[:: -1 if turn % 2 else 1]:
            heats[url].append(asyncio.run(heat(url, job, numbers)))
    return [
        {
            "tokens_per_s": round(statistics.median(speed for speed, _, _ in runs), 2),
            "first_token_s": round(statistics.median(wait for _, wait, _ in runs), 2),
            "valid": f"{sum(valid for *_, valid in runs)}/{rounds * clients}",
        }
        for runs in heats.values()
    ]


def plot(path, files):
    from matplotlib.figure import Figure

    rows = [row for file in files for row in json.loads(Path(file).read_text())["races"]]
    figure = Figure((8, 0.8 + 0.62 * len(rows)), layout="constrained")
    axes = figure.subplots()
    ours, peers = (
        [row["ours"] for row in rows],
        [max(row["peers"], key=lambda p: p["tokens_per_s"]) for row in rows],
    )
    for offset, name, color, results in (
        (-0.2, "thinkgate", "#2563eb", ours),
        (0.2, "the peer", "#9ca3af", peers),
    ):
        speeds = [result["tokens_per_s"] for result in results]
        bars = axes.barh([n + offset for n in range(len(rows))], speeds, 0.38, color=color, label=name)
        ratios = [f"  ({s / peer['tokens_per_s']:.2f} x)" for s, peer in zip(speeds, peers, strict=True)]
        axes.bar_label(
            bars, [f"{s:.1f}{r * (results is ours)}" for s, r in zip(speeds, ratios, strict=True)], padding=3
        )
    axes.set(yticks=range(len(rows)), yticklabels=[row["label"] for row in rows], xlabel="tokens a second")
    axes.invert_yaxis()
    axes.margins(x=0.22)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper right")
    figure.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("peers", nargs="+", metavar="PEER_URL")
    parser.add_argument("--job", choices=("solve", "extract"), default="solve")
    parser.add_argument("--questions", type=Path, help='JSON lines with a "question", such as GSM8K')
    parser.add_argument("--clients", type=int, nargs="+", default=[1])
    parser.add_argument("--rounds", type=int, default=4, help="with one client; half as many with more")
    parser.add_argument("--label", default="", help="for the plot")
    parser.add_argument("--plot", help="draw saved results, in place of a race")
    cut = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    args, command = parser.parse_args(sys.argv[1:cut]), sys.argv[cut + 1 :]
    if args.plot:
        return plot(args.plot, args.peers)
    if not command or (args.job == "solve" and not args.questions):
        parser.error("give a model after --, and for solve, --questions")
    lines = args.questions.read_text().splitlines() if args.questions else []
    questions, started = [json.loads(line)["question"] for line in lines], time.perf_counter()

    def job(number):
        return {"solve": solve, "extract": extract}[args.job](number, questions)

    with serving(*command) as url:
        result = {"command": command, "start_s": round(time.perf_counter() - started, 1), "races": []}
        resident = sum(child.memory_full_info().pss for child in psutil.Process().children(recursive=True))
        result["resident_gb"], first = round(resident / 1e9, 2), 1
        race([url, *args.peers], job, 1, 1, 0)
        for clients in args.clients:
            rounds = args.rounds if clients == 1 else max(args.rounds // 2, 1)
            ours, *peers = race([url, *args.peers], job, clients, rounds, first)
            label = f"{args.label or args.job}, {clients} client{'s' * (clients > 1)}"
            result["races"].append({"label": label, "ours": ours, "peers": peers})
            first += clients * rounds
    print(json.dumps(result, indent=1))


if __name__ == "__main__":
    main()
