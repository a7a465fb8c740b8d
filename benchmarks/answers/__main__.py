"""How many answers a real model gets right under each setting, and at what cost. docs/answers.md has the results.

    python -m benchmarks.answers run URL results.jsonl --tasks receipt booking --settings hidden shown --count 12
    python -m benchmarks.answers run URL results.jsonl --tasks gsm8k --gsm8k test.jsonl --settings default early-exit
    python -m benchmarks.answers report results.jsonl

`run` appends a row for each reply, with its text. A row's seconds are its share of the time that its batch took.
"""

import argparse
import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from benchmarks.answers.documents import REPORTED, SYSTEM, TUNING, Document, generate
from benchmarks.answers.report import GSM8K, report

CLIENTS = 16
SETTINGS = {
    "hidden": {"show_schema": False, "second_thoughts": False},
    "shown": {"second_thoughts": False},
    "default": {},
    "early-exit": {"thinking_early_exit": True},
    "system": {"reasoning_effort": "medium"},
}
"""The last also sends a system message with GSM8K. Documents always have one."""
NUMBER = {"type": "object", "properties": {"answer": {"type": "integer"}}, "required": ["answer"]}
# The reserve for the answer leaves a thought 1,024 and 320 of these tokens.
GSM8K_LIMIT, DOCUMENT_LIMIT = 1365, 448


def ask(client, task, setting, index, document):
    messages = [{"role": "user", "content": document.text}]
    if task != GSM8K or setting == "system":
        messages.insert(
            0, {"role": "system", "content": "You are a helpful assistant." if task == GSM8K else SYSTEM}
        )
    body = {
        "messages": messages,
        "response_format": {"type": "json_schema", "json_schema": {"name": task, "schema": document.schema}},
        "max_tokens": GSM8K_LIMIT if task == GSM8K else DOCUMENT_LIMIT,
        "seed": index,
        "temperature": 0.6,
        "top_p": 0.95,
    }
    reply = client.post("/v1/chat/completions", json=body | SETTINGS[setting]).raise_for_status().json()
    (choice,) = reply["choices"]
    values = json.loads(choice["message"]["content"]) if choice["finish_reason"] == "stop" else {}
    return {
        "task": task,
        "setting": setting,
        "index": index,
        "fields": len(document.expected),
        "wrong": [key for key, value in document.expected.items() if values.get(key) != value],
        "tokens": reply["usage"]["completion_tokens"],
        **{
            key: choice.get(key)
            for key in ("overruled", "second_thoughts", "reasoning_end_reason", "message")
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


def run(args):
    with (
        httpx.Client(base_url=args.url, timeout=None, trust_env=False) as client,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        for setting in args.settings:
            started = time.monotonic()
            jobs = [(task, setting, *each) for task in args.tasks for each in documents(args, task).items()]
            rows = list(pool.map(lambda job: ask(client, *job), jobs))
            seconds = (time.monotonic() - started) / len(rows)
            with args.results.open("a") as output:
                output.writelines(json.dumps(row | {"seconds": seconds}) + "\n" for row in rows)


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
    commands.add_parser("report").add_argument("results", type=Path)
    args = parser.parse_args()
    if args.command == "run":
        if GSM8K in args.tasks and not args.gsm8k:
            parser.error("the task gsm8k needs --gsm8k")
        run(args)
    report([json.loads(line) for line in args.results.read_text().splitlines()])


if __name__ == "__main__":
    main()
