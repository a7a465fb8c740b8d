"""Final validation against the official JSON-Schema-Test-Suite.

python -m benchmarks.schema_suite FOLDER [--verbose]

FOLDER is a checkout of https://github.com/json-schema-org/JSON-Schema-Test-Suite. Final validation shares its
document reader and its regex parser with the masks, so this is the check that neither fools both. Exits with 1
if an invalid instance of the required tests is accepted.
"""

import argparse
import json
import sys
from collections import Counter
from pathlib import Path

from thinkgate.grammar.constraints import ConstraintError
from thinkgate.grammar.json_schema.document import Document
from thinkgate.grammar.json_schema.string_formats import FORMATS, REGEX_FORMAT
from thinkgate.grammar.validation.json_schema import Validator

DIALECTS = {
    "draft2020-12": "https://json-schema.org/draft/2020-12/schema",
    "draft2019-09": "https://json-schema.org/draft/2019-09/schema",
    **{f"draft{number}": f"http://json-schema.org/draft-0{number}/schema#" for number in (7, 6, 4)},
}
COLUMNS = ("invalid", "invalid accepted", "valid", "valid refused", "in refused schemas")


def parts(folder):
    """The required tests, and the optional ones for what the server asserts."""
    formats = [folder / "optional" / "format" / f"{name}.json" for name in (*FORMATS, REGEX_FORMAT)]
    patterns = [folder / "optional" / f"{name}-regex.json" for name in ("ecmascript", "non-bmp")]
    return {
        "required": sorted(folder.glob("*.json")),
        "optional": [p for p in formats + patterns if p.exists()],
    }


def outcomes(group, dialect):
    """For each test, its columns and what to say of it if it is wrong."""
    schema = {"$schema": dialect} | group["schema"] if isinstance(group["schema"], dict) else group["schema"]
    try:
        validator = Validator(Document(schema))
    except ConstraintError:
        yield from ((["in refused schemas"], None) for _ in group["tests"])
        return
    for test in group["tests"]:
        kind = "valid" if test["valid"] else "invalid"
        if (validator.violation(json.dumps(test["data"])) is None) == test["valid"]:
            yield [kind], None
        else:
            wrong = "valid refused" if test["valid"] else "invalid accepted"
            yield [kind, wrong], f"{wrong}: {group['description']}: {test['description']}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--verbose", action="store_true", help="print each wrong result")
    args = parser.parse_args()
    if not (args.folder / "tests" / "draft2020-12").is_dir():
        parser.error(f"{args.folder} has no tests/draft2020-12; give the suite's top folder")
    totals = {"required": Counter(), "optional": Counter()}
    print(f"{'':24}", *(f"{column:>19}" for column in COLUMNS))
    for name, dialect in DIALECTS.items():
        for part, files in parts(args.folder / "tests" / name).items():
            counts = Counter()
            for file in files:
                for group in json.loads(file.read_text("utf-8")):
                    for columns, note in outcomes(group, dialect):
                        counts.update(columns)
                        if note and args.verbose:
                            print(f"  {name}/{file.name}: {note}")
            totals[part] += counts
            print(f"{f'{name}, {part}':24}", *(f"{counts[column]:19}" for column in COLUMNS))
    for part, counts in totals.items():
        print(f"{f'all, {part}':24}", *(f"{counts[column]:19}" for column in COLUMNS))
    return bool(totals["required"]["invalid accepted"])


if __name__ == "__main__":
    sys.exit(main())
