"""A tool call and then a final answer from a running server, through the openai and the anthropic SDK.

    python -m benchmarks.tool_round_trip http://127.0.0.1:8000

The model chooses by itself whether to call. Its answer is right if it has the temperature that only the tool
knows. The exit status is 0 if every round trip is.
"""

import argparse
import json
import sys

import anthropic
import openai

QUESTION = {"role": "user", "content": "What is the weather in Lisbon right now?"}
NAME, DESCRIPTION = "get_weather", "The current weather in a city."
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TEMPERATURE = 23
RESULT = json.dumps({"temperature_celsius": TEMPERATURE, "sky": "clear"})


def show(label, text):
    if text:
        print(f"  {label}: {text}", flush=True)


def through_openai(args, model):
    """Chat completions, whole. Returns the final answer, or None if the model did not call and then answer."""
    client = openai.OpenAI(
        base_url=f"{args.url}/v1", api_key=args.api_key, timeout=args.timeout, max_retries=0
    )
    tool = {
        "type": "function",
        "function": {"name": NAME, "description": DESCRIPTION, "parameters": PARAMETERS},
    }
    extras = {"thinking_token_budget": args.budget} if args.budget else {"reasoning_effort": "none"}
    messages = [QUESTION]

    def ask():
        reply = client.chat.completions.create(
            model=model,
            messages=messages,
            tools=[tool],
            max_tokens=args.max_tokens,
            temperature=0,
            extra_body=extras,
        )
        message, usage = reply.choices[0].message, reply.usage
        show("thinking", getattr(message, "reasoning", None))
        show("text", message.content)
        for call in message.tool_calls or ():
            show("call", f"{call.function.name}({call.function.arguments})")
        cached = usage.prompt_tokens_details.cached_tokens
        show(
            "end", f"{reply.choices[0].finish_reason}; {cached} of {usage.prompt_tokens} prompt tokens cached"
        )
        return message

    first = ask()
    if not first.tool_calls:
        return None
    show("result", RESULT)
    messages += [
        first,
        *({"role": "tool", "tool_call_id": c.id, "content": RESULT} for c in first.tool_calls),
    ]
    second = ask()
    return None if second.tool_calls else second.content


def through_anthropic(args, model):
    """Messages, streamed. Returns the same."""
    client = anthropic.Anthropic(base_url=args.url, api_key=args.api_key, timeout=args.timeout, max_retries=0)
    tool = {"name": NAME, "description": DESCRIPTION, "input_schema": PARAMETERS}
    thinking = {"type": "enabled", "budget_tokens": args.budget} if args.budget else {"type": "disabled"}
    messages = [QUESTION]

    def ask():
        options = {"max_tokens": args.max_tokens, "thinking": thinking, "extra_body": {"temperature": 0}}
        with client.messages.stream(model=model, messages=messages, tools=[tool], **options) as stream:
            reply = stream.get_final_message()
        for block in reply.content:
            if block.type == "tool_use":
                show("call", f"{block.name}({json.dumps(block.input)})")
            else:
                show(block.type, getattr(block, block.type))
        cached = reply.usage.cache_read_input_tokens
        show(
            "end",
            f"{reply.stop_reason}; {cached} of {cached + reply.usage.input_tokens} prompt tokens cached",
        )
        return reply

    first = ask()
    if first.stop_reason != "tool_use":
        return None
    show("result", RESULT)
    calls = [block for block in first.content if block.type == "tool_use"]
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": RESULT} for call in calls]
    messages += [{"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    second = ask()
    text = "".join(block.text for block in second.content if block.type == "text")
    return None if second.stop_reason == "tool_use" else text


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("url", type=lambda url: url.rstrip("/").removesuffix("/v1"))
    parser.add_argument("--api-key", default="none")
    parser.add_argument(
        "--budget", type=int, default=256, help="tokens of thinking a turn; 0 switches it off"
    )
    parser.add_argument("--max-tokens", type=int, default=512)
    parser.add_argument("--timeout", type=float, default=1800, help="seconds for each request")
    args = parser.parse_args()
    model = openai.OpenAI(base_url=f"{args.url}/v1", api_key=args.api_key).models.list().data[0].id
    wrong = 0
    for name, round_trip in (("openai", through_openai), ("anthropic", through_anthropic)):
        print(name, flush=True)
        is_right = str(TEMPERATURE) in (round_trip(args, model) or "")
        print(f"  {'right' if is_right else 'WRONG'}", flush=True)
        wrong += not is_right
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
