"""Writes seeded invoices with their right extractions, as questions for `thinkgate bench`.

    python -m benchmarks.invoices 16 > invoices.jsonl

As in most real schemas, what a field means is said only by its name, its type and its description.
"""

import json
import random
import sys
from datetime import date, timedelta

FIELDS = {
    "seller": {"type": "string", "maxLength": 40},
    "due_date": {"type": "string", "format": "date"},
    "items": {"type": "integer", "description": "How many units were sold in all"},
    "total": {"type": "integer", "description": "Dollars"},
}
SCHEMA = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
COMPANIES = ("Northwind", "Contoso", "Fabrikam", "Tailspin", "Litware", "Proseware")


def invoice(rng):
    seller, buyer = rng.sample(COMPANIES, 2)
    issued, days = date(2025, rng.randint(1, 12), rng.randint(1, 13)), rng.choice((7, 10, 14))
    lines = [
        (rng.randint(2, 9), name, rng.randint(2, 9) * 10)
        for name in rng.sample(("desks", "lamps", "chairs"), 2)
    ]
    total = sum(count * price for count, _, price in lines)
    listed = ", ".join(f"{count} {name} at ${price}" for count, name, price in lines)
    text = (
        f"{seller} bills {buyer} on {issued:%B %d, %Y}: {listed}, total ${total}. Payable within {days} days."
    )
    values = seller, str(issued + timedelta(days)), sum(count for count, _, _ in lines), total
    return {
        "prompt": f"Extract this invoice.\n\n{text}",
        "expected": dict(zip(FIELDS, values, strict=True)),
        "schema": SCHEMA,
    }


if __name__ == "__main__":
    rng = random.Random(0)
    for _ in range(int(sys.argv[1])):
        print(json.dumps(invoice(rng)))
