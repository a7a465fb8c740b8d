"""Memory while distinct schemas are compiled, used and checked, one after another.

python -m benchmarks.schema_memory --tokenizer MODEL [--schemas 10000]
"""

import argparse
import json
from contextlib import suppress

import psutil

from tests.support.walks import takes
from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.grammar.compiler import Compiler
from thinkgate.grammar.constraints import GrammarSettings, JsonSchema


def example(index):
    properties = {
        f"name_{index}": {"type": "string", "pattern": f"^[a-z]+{index}$"},
        "count": {"type": "integer", "maximum": index},
        "kind": {"enum": ["plain", f"kind {index}"]},
        "note": {"type": "string"},
    }
    answer = {f"name_{index}": f"a{index}", "count": 0, "kind": "plain", "note": "Some words."}
    return JsonSchema(json.dumps({"type": "object", "properties": properties})), json.dumps(answer)


def megabytes_of_workers():
    total = 0
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            total += child.memory_full_info().pss
    return total >> 20


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tokenizer", default="Qwen/Qwen3-0.6B")
    parser.add_argument("--schemas", type=int, default=10_000)
    args = parser.parse_args()
    vocabulary = Checkpoint.find(args.tokenizer, weights=False).vocabulary()
    compiler = Compiler(vocabulary, GrammarSettings())
    compiler.warm()
    print("schemas  this process (MB, resident)  workers (MB, proportional)")
    for index in range(args.schemas + 1):
        if index % max(args.schemas // 10, 1) == 0:
            print(
                f"{index:7}  {psutil.Process().memory_info().rss >> 20:27}  {megabytes_of_workers():26}",
                flush=True,
            )
        schema, answer = example(index)
        grammar = compiler.compile(schema).result()
        assert (
            takes(grammar.matcher(), vocabulary, answer) and grammar.check(answer.encode()).result() is None
        )
    compiler.close()


if __name__ == "__main__":
    main()
