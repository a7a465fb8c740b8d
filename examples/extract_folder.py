"""Extract the invoices in a folder of text files, and print one line of JSON for each file.

    python examples/extract_folder.py FOLDER [MODEL] > invoices.jsonl

Change `Invoice` to fit your documents. The model sees each field's description.
"""

import argparse
import datetime
import json
import sys
from pathlib import Path

from pydantic import BaseModel, Field

from thinkgate import LLM


class Invoice(BaseModel):
    number: str = Field(description="The invoice's number, as it is printed", max_length=40)
    vendor: str = Field(description="The company that sent the invoice", max_length=80)
    issued: datetime.date
    total: float = Field(description="The amount to pay, with tax")
    currency: str = Field(description="An ISO 4217 code, such as EUR", pattern="^[A-Z]{3}$")


def main() -> int:
    parser = argparse.ArgumentParser(description="Extract the invoices in a folder of .txt and .md files.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM3-3B")
    args = parser.parse_args()

    paths = sorted(path for path in args.folder.rglob("*") if path.suffix.lower() in (".txt", ".md"))
    if not paths:
        parser.error(f"{args.folder} holds no .txt or .md file")
    prompts: dict[Path, str] = {}
    rows: dict[Path, dict[str, object]] = {}
    for path in paths:
        try:
            if text := path.read_text("utf-8-sig").strip():
                prompts[path] = f"Extract this invoice.\n\n{text}"
            else:
                rows[path] = {"error": "The file is empty."}
        except (OSError, UnicodeDecodeError) as error:
            rows[path] = {"error": f"The file cannot be read as UTF-8: {error}"}

    with LLM(args.model) as llm:
        replies = llm.parse(prompts.values(), Invoice, thinking_token_budget=300, temperature=0)

    for path, reply in zip(prompts, replies, strict=True):
        if reply.parsed is None:
            rows[path] = {"error": str(reply.error)}
        else:
            # An overruled value fits the schema, but the model wanted to write something else: have it checked.
            rows[path] = {"invoice": reply.parsed.model_dump(mode="json"), "check": reply.overruled}
    for path in paths:
        print(json.dumps({"file": str(path.relative_to(args.folder)), **rows[path]}))
    return 1 if any("error" in row for row in rows.values()) else 0


if __name__ == "__main__":
    sys.exit(main())
