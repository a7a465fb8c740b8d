"""Accuracy against tokens and time, for each way of ending a thought.

    python -m benchmarks.accuracy answer MODEL questions.jsonl answers.jsonl
    python -m benchmarks.accuracy time MODEL questions.jsonl times.jsonl --count 4
    python -m benchmarks.accuracy report answers.jsonl times.jsonl accuracy.png

The questions and the scoring are those of `thinkgate bench --questions`. `answer` runs them in a batch and
generates each thought once. `time` asks a few plainly, one request at a time, on a quiet machine. Both append to
their file, and go on where it ends.
"""

import argparse
import json
from pathlib import Path

from benchmarks.accuracy.report import report
from thinkgate.server.bench.questions import read_questions


def rows_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    for name in ("answer", "time"):
        command = commands.add_parser(name)
        command.add_argument("model")
        command.add_argument("questions", type=Path)
        command.add_argument("output", type=Path)
        command.add_argument("--first", type=int, default=0, help="the index of the first question")
        command.add_argument("--count", type=int, default=100)
    command = commands.add_parser("report")
    for name in ("answers", "times", "plot"):
        command.add_argument(name, type=Path)
    args = parser.parse_args()
    if args.command == "report":
        report(rows_of(args.answers), rows_of(args.times), args.plot)
        return

    from benchmarks.accuracy.runs import Runs

    done = {row["line"] for row in rows_of(args.output)}
    questions = [q for q in read_questions(args.questions)[args.first :][: args.count] if q.line not in done]
    runs = Runs(args.model)
    with args.output.open("a") as output:
        for row in runs.answer_all(questions) if args.command == "answer" else map(runs.time, questions):
            print(json.dumps(row), file=output, flush=True)
    runs.close()


if __name__ == "__main__":
    main()
