#!/usr/bin/env bash
# Send requests with a JSON schema to a running server, and check every answer against that schema.
# Exits 1 on any failure. Needs curl and python3. Reads the key, if there is one, from THINKGATE_API_KEY.
set -euo pipefail

usage() {
  echo "Usage: $0 [URL] [--requests N] [--parallel N]   (defaults: http://127.0.0.1:8000, 50, 1)"
}

url=http://127.0.0.1:8000 requests=50 parallel=1
while (($#)); do
  case $1 in
    -n | --requests | -p | --parallel)
      [[ ${2:-} =~ ^[1-9][0-9]*$ ]] || { echo "$1 takes a positive number, not '${2:-}'." >&2; exit 2; }
      case $1 in -n | --requests) requests=$2 ;; *) parallel=$2 ;; esac
      shift ;;
    -h | --help) usage; exit ;;
    http://* | https://*) url=${1%/} url=${url%/v1} ;;
    *) echo "Unknown argument '$1'." >&2; usage >&2; exit 2 ;;
  esac
  shift
done

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# In a file, the key stays out of the process list.
{
  echo "Content-Type: application/json"
  if [[ -n ${THINKGATE_API_KEY:-} ]]; then echo "Authorization: Bearer $THINKGATE_API_KEY"; fi
} >"$work/headers"
curl=(curl --silent --show-error --max-time 600 --header "@$work/headers")

cat >"$work/schema" <<'JSON'
{
  "type": "object",
  "properties": {
    "name": {"type": "string", "maxLength": 40},
    "age": {"type": "integer", "minimum": 0, "maximum": 999},
    "role": {"type": "string", "enum": ["mage", "warrior", "healer"]}
  },
  "required": ["name", "age", "role"],
  "additionalProperties": false
}
JSON

if ! "${curl[@]}" --fail --output "$work/models" "$url/v1/models"; then
  echo "Cannot list the models at $url. Is the server up, and THINKGATE_API_KEY its key?" >&2
  exit 1
fi

python3 - "$work" "$requests" <<'PYTHON'
import json, pathlib, sys

work = pathlib.Path(sys.argv[1])
schema = json.loads((work / "schema").read_bytes())
for number in range(1, int(sys.argv[2]) + 1):
    body = {
        "model": json.loads((work / "models").read_bytes())["data"][0]["id"],
        "messages": [{"role": "user", "content": f"Create a hero for chapter {number} of a story."}],
        "response_format": {"type": "json_schema", "json_schema": {"name": "hero", "schema": schema}},
        "max_tokens": 512,
        "thinking_token_budget": 96,
        "seed": number,
    }
    (work / f"{number}.request").write_text(json.dumps(body))
PYTHON

# A request that fails leaves no reply, and is counted below.
seq "$requests" | xargs -P "$parallel" -I{} "${curl[@]}" --data "@$work/{}.request" --output "$work/{}.reply" \
  --write-out "request {}: HTTP %{http_code} in %{time_total} s\n" "$url/v1/chat/completions" || true

python3 - "$work" "$requests" <<'PYTHON'
import json, pathlib, sys

TYPES = {"object": dict, "string": str, "integer": int}
# One rule for each keyword of the schema above. A keyword with no rule is an error, never a pass.
RULES = {
    "type": lambda value, name, schema: type(value) is TYPES[name],
    "enum": lambda value, options, schema: value in options,
    "maxLength": lambda value, limit, schema: len(value) <= limit,
    "minimum": lambda value, limit, schema: value >= limit,
    "maximum": lambda value, limit, schema: value <= limit,
    "required": lambda value, keys, schema: set(keys) <= set(value),
    "additionalProperties": lambda value, allowed, schema: allowed or set(value) <= set(schema["properties"]),
    "properties": lambda value, inner, schema: all(check(value[k], inner[k]) for k in inner if k in value),
}


def check(value, schema):
    for keyword, argument in schema.items():
        if not RULES[keyword](value, argument, schema):
            raise ValueError(f"{value!r} breaks {keyword}: {argument}")
    return True


def without_duplicates(pairs):
    if len(dict(pairs)) < len(pairs):
        raise ValueError("a key is given twice")
    return dict(pairs)


work, total, valid = pathlib.Path(sys.argv[1]), int(sys.argv[2]), 0
for number in range(1, total + 1):
    path = work / f"{number}.reply"
    reply = path.read_bytes() if path.exists() else b""
    try:
        choice = json.loads(reply)["choices"][0]
        if choice["finish_reason"] != "stop":
            raise ValueError(f"finish_reason is {choice['finish_reason']!r}")
        answer = json.loads(choice["message"]["content"], object_pairs_hook=without_duplicates)
        valid += check(answer, json.loads((work / "schema").read_bytes()))
    except (ValueError, LookupError, TypeError) as error:
        print(f"request {number} failed: {error!r} in {reply[:300] or 'no reply'!r}", file=sys.stderr)
print(f"{valid} of {total} answers are valid")
sys.exit(valid < total)
PYTHON
