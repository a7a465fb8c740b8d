"""What the benchmark asks for. It uses only fields that every OpenAI-compatible server knows."""

from __future__ import annotations

import random
from dataclasses import dataclass, field
from typing import Any

_WORDS = ("river", "stone", "north", "market", "winter", "letter", "road", "king", "ship", "the", "of", "and")


def _hero_schema() -> dict[str, Any]:
    properties = {
        "name": {"type": "string"},
        "age": {"type": "integer"},
        "role": {"type": "string", "enum": ["mage", "warrior", "healer"]},
    }
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


@dataclass(frozen=True)
class Workload:
    prompts: tuple[str, ...] = ("Create a hero for a story, with a name, an age and a role.",)
    schema: dict[str, Any] | None = field(default_factory=_hero_schema)
    context_words: int = 50
    max_tokens: int = 1024
    temperature: float = 0.6
    extra_body: dict[str, Any] = field(default_factory=dict)

    def body(self, model: str, number: int) -> dict[str, Any]:
        # Unseeded: a second run against the same server must not find the first one's prompts cached.
        context = " ".join(random.choices(_WORDS, k=self.context_words))
        prompt = self.prompts[number % len(self.prompts)]
        return self.chat(
            model, [{"role": "user", "content": f"{context}\n\n{prompt}" if context else prompt}]
        )

    def chat(self, model: str, messages: list[dict[str, Any]]) -> dict[str, Any]:
        body: dict[str, Any] = {
            "model": model,
            "messages": messages,
            "max_tokens": self.max_tokens,
            "temperature": self.temperature,
        }
        if self.schema is not None:
            wanted = {"name": "answer", "schema": self.schema}
            body["response_format"] = {"type": "json_schema", "json_schema": wanted}
        return body | self.extra_body | {"stream": True, "stream_options": {"include_usage": True}}
