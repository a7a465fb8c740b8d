"""A small agent that answers questions about a shop, with two tools.

    python examples/agent.py "What do 3 lamps cost?" [MODEL]

A call's arguments always fit the tool's schema, so the loop needs no code to parse or repair them.
"""

import argparse
import json
import sys
from collections.abc import Callable
from typing import Any, Literal

from pydantic import TypeAdapter

from thinkgate import LLM

MAX_TURNS = 6
PRODUCTS = {"lamp": {"price": 24.5, "in_stock": 7}, "desk": {"price": 180.0, "in_stock": 0}}


def look_up(product: Literal["lamp", "desk"]) -> dict[str, float]:
    """Get a product's price in euros, and how many are in stock."""
    return PRODUCTS[product]


def multiply(a: float, b: float) -> float:
    """Multiply two numbers."""
    return a * b


FUNCTIONS: dict[str, Callable[..., Any]] = {"look_up": look_up, "multiply": multiply}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": each.__doc__,
            "parameters": TypeAdapter(each).json_schema(),
        },
    }
    for name, each in FUNCTIONS.items()
]


def answer(llm: LLM, question: str) -> str:
    messages: list[dict[str, Any]] = [{"role": "user", "content": question}]
    for turn in range(1, MAX_TURNS + 1):
        # The model must look something up before it answers, and must answer in its last turn.
        choice = "required" if turn == 1 else "none" if turn == MAX_TURNS else "auto"
        reply = llm.chat(messages, tools=TOOLS, tool_choice=choice, thinking_token_budget=300, temperature=0)
        if not reply.tool_calls:
            break
        messages.append(reply.message)
        for call in reply.tool_calls:
            result = FUNCTIONS[call.name](**call.arguments)
            print(f"{call.name}({call.arguments}) -> {result}", file=sys.stderr)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": json.dumps(result)})
    if reply.finish_reason == "length":
        sys.exit("The reply was cut before its end.")
    return reply.content


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Answer a question about a shop.")
    parser.add_argument("question")
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM3-3B")
    args = parser.parse_args()
    with LLM(args.model) as llm:
        print(answer(llm, args.question))
