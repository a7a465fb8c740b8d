"""How many answers a real model gets right under each setting, and at what cost. docs/answers.md has the results.

    python -m benchmarks.answers run URL results.jsonl --tasks receipt booking --settings hidden shown --count 12
    python -m benchmarks.answers run URL results.jsonl --tasks gsm8k --gsm8k test.jsonl --settings default early-exit
    python -m benchmarks.answers report results.jsonl

`run` appends a row for each reply, with its text, and skips the items that the file already holds. Time is divided
equally among the requests in flight, so the rows' seconds add up to the length of the run.
"""

import argparse
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import httpx

from benchmarks.answers.documents import CALLS, REPORTED, SYSTEM, TUNING, Document, generate
from benchmarks.answers.report import GSM8K, report

HIDDEN, EARLY_EXIT = {"show_schema": False, "second_thoughts": False}, {"thinking_early_exit": True}
SETTINGS = {
    "hidden": HIDDEN,
    "shown": {"second_thoughts": False},
    "default": {},
    "early-exit": EARLY_EXIT,
    "hidden-early-exit": HIDDEN | EARLY_EXIT,
    "system": {"reasoning_effort": "medium"},
}
"""The last also sends a system message with GSM8K. Documents always have one."""
NUMBER = {"type": "object", "properties": {"answer": {"type": "integer"}}, "required": ["answer"]}
# The reserve for the answer leaves a thought 1,024 and 320 of these tokens.
GSM8K_LIMIT, DOCUMENT_LIMIT = 1365, 448


class SharedClock:
    """A clock that runs at 1 / N of real time while N requests are in flight."""

    def __init__(self):
        self._lock, self._in_flight = threading.Lock(), 0
        self._reading, self._read_at = 0.0, time.monotonic()

    def read(self, joining):
        """`joining` is 1 when a request starts and -1 when it ends."""
        with self._lock:
            now = time.monotonic()
            self._reading += (now - self._read_at) / max(self._in_flight, 1)
            self._read_at, self._in_flight = now, self._in_flight + joining
            return self._reading


def request(task, setting, index, document):
    messages = [{"role": "user", "content": document.text}]
    if task != GSM8K or setting == "system":
        system = "You are a helpful assistant." if task in (GSM8K, *CALLS) else SYSTEM
        messages.insert(0, {"role": "system", "content": system})
    body = {
        "messages": messages,
        "max_tokens": GSM8K_LIMIT if task == GSM8K else DOCUMENT_LIMIT,
        "seed": index,
        "temperature": 0.6,
        "top_p": 0.95,
        "cache_salt": setting,  # No setting is timed on a prompt that another has read.
    }
    if task in CALLS:
        body["tools"] = [{"type": "function", "function": {"name": task, "parameters": document.schema}}]
        body |= {"tool_choice": "required", "parallel_tool_calls": False}
    else:
        form = {"name": task, "schema": document.schema}
        body["response_format"] = {"type": "json_schema", "json_schema": form}
    return body | SETTINGS[setting]


def ask(client, clock, task, setting, index, document):
    started = clock.read(1)
    response = client.post("/v1/chat/completions", json=request(task, setting, index, document))
    seconds, reply = clock.read(-1) - started, response.raise_for_status().json()
    (choice,) = reply["choices"]
    calls = choice["message"].get("tool_calls")
    text = calls[0]["function"]["arguments"] if calls else choice["message"]["content"]
    values = {} if choice["finish_reason"] == "length" else json.loads(text.replace("+00:00", "Z"))
    return {
        "task": task,
        "setting": setting,
        "index": index,
        "fields": len(document.expected),
        "wrong": [key for key, value in document.expected.items() if values.get(key, ...) != value],
        "tokens": reply["usage"]["completion_tokens"],
        "seconds": seconds,
        **{
            key: choice.get(key)
            for key in ("overruled", "second_thoughts", "second_reasoning", "reasoning_end_reason", "message")
        },
    }


def documents(args, task):
    indices = range(args.first, args.first + args.count)
    if task != GSM8K:
        return {index: generate(task, index) for index in indices}
    rows = [json.loads(line) for line in args.gsm8k.read_text().splitlines()]
    return {
        index: Document(rows[index]["question"], NUMBER, {"answer": rows[index]["answer"]})
        for index in indices
    }


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def run(args):
    done, clock = (
        {(row["task"], row["setting"], row["index"]) for row in read_rows(args.results)},
        SharedClock(),
    )
    with (
        httpx.Client(base_url=args.url, timeout=None, trust_env=False) as client,
        ThreadPoolExecutor(args.clients) as pool,
        args.results.open("a") as output,
    ):
        for setting in args.settings:
            asked = [
                pool.submit(ask, client, clock, task, setting, index, document)
                for task in args.tasks
                for index, document in documents(args, task).items()
                if (task, setting, index) not in done
            ]
            for reply in as_completed(asked):
                print(json.dumps(reply.result()), file=output, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    command = commands.add_parser("run")
    command.add_argument("url")
    command.add_argument("results", type=Path)
    command.add_argument("--tasks", nargs="+", choices=[*REPORTED, *TUNING, GSM8K], default=list(REPORTED))
    command.add_argument("--settings", nargs="+", choices=SETTINGS, default=["hidden", "shown", "default"])
    command.add_argument("--gsm8k", type=Path, help='lines of {"question": ..., "answer": N}')
    command.add_argument("--first", type=int, default=0, help="the index of each task's first item")
    command.add_argument("--count", type=int, default=12, help="items of each task")
    command.add_argument("--clients", type=int, default=16)
    commands.add_parser("report").add_argument("results", type=Path)
    args = parser.parse_args()
    if args.command == "run":
        if GSM8K in args.tasks and not args.gsm8k:
            parser.error("the task gsm8k needs --gsm8k")
        run(args)
    report(read_rows(args.results))


if __name__ == "__main__":
    main()
