"""An agent's day, through OpenAI's Python client: a long system prompt, conversations that grow to 8,000
tokens by tool calls, cancelled requests and two restarts."""

import argparse
import itertools
import random
import shlex
import statistics
import sys
import time
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import openai

from bench.support import comparison
from bench.support.comparison import paired, parse_limit, spread
from bench.support.desktop import desktop
from bench.support.machine import bytes_read
from bench.support.servers import PROMPT, Server, serve_on

CONTEXT, SYSTEM_TOKENS, FILE_TOKENS, ANSWER_TOKENS = 8704, 2000, 1360, 24
CHUNKS_BEFORE_CANCELLING = 4
# The turns between two restarts, by conversation. After a restart the user goes on where they were.
SPELLS = (0, 0, 1), (1, 2, 2, 0, 0, 1), (1, 2, 2)
TEMPLATE = Path(__file__).with_suffix(".jinja")
FILES = ["cache.md", "router.md", "disk.md"]
TOOLS: Any = [
    {
        "type": "function",
        "function": {
            "name": "read_file",
            "description": "Read one of the project's files.",
            "parameters": {"type": "object", "properties": {"path": {"enum": FILES}}, "required": ["path"]},
        },
    }
]


@dataclass
class Day:
    first_tokens: list[float] = field(default_factory=list)
    n_generated: int = 0
    generating_seconds: float = 0
    n_evaluated: int = 0
    longest: int = 0
    n_failed: int = 0
    seconds: float = 0
    bytes_read: int = 0
    peak_bytes: int = 0


def text_of(server: Server, n_tokens: int, seed: int) -> str:
    words = " ".join(random.Random(seed).choices(PROMPT.split(), k=n_tokens))
    tokens = server.ask("/tokenize", {"content": words})["tokens"][:n_tokens]
    return str(server.ask("/detokenize", {"tokens": tokens})["content"])


def stream(client: openai.OpenAI, day: Day, messages: list[Any], cancels: bool, **options: Any) -> Any:
    """Returns the assistant's message, with a call if one was required. A chunk holds a token."""
    start, times, content, arguments = time.monotonic(), [], "", ""
    with client.chat.completions.create(
        model="any", messages=messages, tools=TOOLS, temperature=0, stream=True, **options
    ) as chunks:
        for chunk in chunks:
            times.append(time.monotonic())
            for delta in (choice.delta for choice in chunk.choices):
                content += delta.content or ""
                arguments += "".join(
                    call.function.arguments or "" for call in delta.tool_calls or [] if call.index == 0
                )
            if timings := chunk.model_extra.get("timings"):
                day.n_generated += timings["predicted_n"]
                day.generating_seconds += timings["predicted_ms"] / 1000
                day.n_evaluated += timings["prompt_n"]
                day.longest = max(
                    day.longest, timings["prompt_n"] + timings["cache_n"] + timings["predicted_n"]
                )
            if cancels and len(times) == CHUNKS_BEFORE_CANCELLING:
                break
    day.first_tokens.append(times[0] - start)
    call = {
        "id": f"call{len(messages)}",
        "type": "function",
        "function": {"name": "read_file", "arguments": arguments},
    }
    return {"role": "assistant", "content": content} | (
        {"tool_calls": [call]} if options["tool_choice"] == "required" else {}
    )


def take_turn(server: Server, day: Day, messages: list[Any], number: int) -> None:
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0, timeout=None)
    answering: Any = {"tool_choice": "auto", "max_tokens": ANSWER_TOKENS, "extra_body": {"ignore_eos": True}}
    messages.append(
        {
            "role": "user",
            "content": f"Task {number}: call the tool read_file with the path {FILES[number % 3]}.",
        }
    )
    try:
        if number % 3 == 1:
            messages[-1]["content"] += " First tell me your plan."
            stream(client, day, messages, True, **answering)
            # The server notices a cancellation a little later, and until then that slot keeps its context.
            while any(slot["is_processing"] for slot in server.ask("/slots")):
                time.sleep(0.05)
            messages[-1]["content"] += " No, just call the tool."
        messages.append(
            stream(
                client, day, messages, False, tool_choice="required", max_tokens=96, parallel_tool_calls=False
            )
        )
        result = text_of(server, FILE_TOKENS, number)
        messages.append(
            {"role": "tool", "tool_call_id": messages[-1]["tool_calls"][0]["id"], "content": result}
        )
        messages.append(stream(client, day, messages, False, **answering))
    except (openai.APIError, OSError) as error:
        print(f"bench: a request failed: {error!r}", file=sys.stderr)
        day.n_failed += 1


def live(model: Path, limit: int, options: list[str] | None, flags: list[str]) -> Day:
    day, numbers = Day(), itertools.count()
    conversations: dict[int, list[Any]] = {}
    with desktop(model, limit) as machine:
        start, before = time.monotonic(), bytes_read()
        for spell in SPELLS:
            with serve_on(
                machine, options, "-c", CONTEXT, "--chat-template-file", TEMPLATE, *flags
            ) as server:
                system = {"role": "system", "content": text_of(server, SYSTEM_TOKENS, -1)}
                for which in spell:
                    take_turn(server, day, conversations.setdefault(which, [system]), next(numbers))
        day.seconds, day.bytes_read = time.monotonic() - start, bytes_read() - before
        day.peak_bytes = machine.cgroup.peak_bytes()
    return day


def row(name: str, days: list[Day], stock: list[Day]) -> list[object]:
    return [
        name,
        spread((day.seconds for day in days), ".0f"),
        paired((day.seconds for day in days), (day.seconds for day in stock)),
        spread((statistics.median(day.first_tokens) for day in days), ".1f"),
        spread((max(day.first_tokens) for day in days), ".1f"),
        spread((day.n_generated / day.generating_seconds for day in days), ".1f"),
        spread((day.n_evaluated for day in days), ".0f"),
        max(day.longest for day in days),
        spread((day.bytes_read / 2**30 for day in days), ".1f"),
        spread((day.peak_bytes / 2**30 for day in days), ".2f"),
        sum(day.n_failed for day in days),
    ]


def parse_arguments() -> argparse.Namespace:
    parser = comparison.parser("day", __doc__, repeats=1, compares=False)
    parser.add_argument("model", type=Path, help="a Granite model")
    parser.add_argument("--limit", type=parse_limit, help="like 2G (default: half of the model's size)")
    parser.add_argument("--stock", default="", metavar="FLAGS", help="for stock's llama-server")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    limit = arguments.limit or arguments.model.stat().st_size // 2
    sides: dict[str, tuple[list[str] | None, list[str]]] = {
        "expertd --keep-prompts": (["--keep-prompts"], []),
        "expertd": ([], []),
        "Stock": (None, shlex.split(arguments.stock)),
    }
    days = defaultdict(list)
    with comparison.workspace():
        for side in comparison.in_turns(sides, arguments.repeats):
            days[side].append(live(arguments.model, limit, *sides[side]))
    headings = "Seconds", "Times stock", "First token, median s", "Longest", "Generation tok/s"
    comparison.print_table(
        ["", *headings, "Prompt tokens computed", "Longest context", "Read GiB", "Peak GiB", "Failed"],
        (row(side, each, days["Stock"]) for side, each in days.items()),
    )
