"""Extract the invoices in a folder of text files and scans, and print one line of JSON for each file.

    python examples/extract_folder.py FOLDER [MODEL] > invoices.jsonl

Change `Invoice` to fit your documents. The model sees each field's description. Scans need a model that
takes images, such as Qwen/Qwen3.5-9B or HuggingFaceTB/SmolVLM-256M-Instruct.
"""

import argparse
import datetime
import json
import sys
from pathlib import Path

from pydantic import BaseModel, Field

from thinkgate import LLM

TEXTS = (".txt", ".md")
IMAGES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp")


class Invoice(BaseModel):
    number: str = Field(description="The invoice's number, as it is printed", max_length=40)
    vendor: str = Field(description="The company that sent the invoice", max_length=80)
    issued: datetime.date
    total: float = Field(description="The amount to pay, with tax")
    currency: str = Field(description="An ISO 4217 code, such as EUR", pattern="^[A-Z]{3}$")


def read(path: Path) -> list[dict[str, object]]:
    """Returns the conversation that asks about a file."""
    document: Path | str
    if path.suffix.lower() in IMAGES:
        document = path
    elif path.suffix.lower() not in TEXTS:
        raise ValueError("it is neither text nor an image; convert it")
    elif not (document := path.read_text("utf-8-sig").strip()):
        raise ValueError("it is empty")
    return [{"role": "user", "content": [document, "Extract this invoice."]}]


def main() -> int:
    parser = argparse.ArgumentParser(description="Extract the invoices in a folder of text files and scans.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM3-3B")
    args = parser.parse_args()

    paths = sorted(path for path in args.folder.rglob("[!.]*") if path.is_file())
    if not paths:
        parser.error(f"{args.folder} is not a folder with files in it")
    prompts: dict[Path, list[dict[str, object]]] = {}
    rows: dict[Path, dict[str, object]] = {}
    for path in paths:
        try:
            prompts[path] = read(path)
        except (OSError, ValueError) as error:
            rows[path] = {"error": f"The file cannot be read: {error}."}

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
