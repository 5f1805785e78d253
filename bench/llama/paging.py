"""Cold runs under memory limits: expertd against stock and any peers."""

from pathlib import Path

from bench.support import cases, comparison
from bench.support.cases import UNREPACKED, Case
from bench.support.comparison import parse_limit
from bench.support.machine import GIB
from bench.support.workloads import prose_workload, replay_model
from tests.fixtures import traces


def main() -> None:
    parser = comparison.parser("paging", __doc__, repeats=3)
    add, source = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    source("--model", type=Path, help="a trained model (default: a generated one that replays a trace)")
    source("--trace", type=Path, help="the trace to replay (default: a synthetic one)")
    add("--width", type=int, default=512, help="of a generated expert (default: %(default)s)")
    add("--keep", type=Path, help="keep the generated model as this file, or use it if it is there")
    add("--limits", type=parse_limit, nargs="+", default=[2 * GIB], help="like 1G 2G (default: 2G)")
    add("--prompt-tokens", type=int, default=32, help="over 64 use every expert of a generated model")
    add("--tokens", type=int, default=256, help="to generate (default: %(default)s)")
    add("--clients", type=int, default=1, help="processes on a generated model, under one limit")
    cases.add_contenders(parser)
    arguments = parser.parse_args()
    with comparison.workspace() as folder:
        if arguments.model:
            work = prose_workload(arguments.model, arguments.prompt_tokens, arguments.tokens)
        else:
            trace = arguments.trace and traces.read(arguments.trace)
            model = replay_model(arguments.keep or folder / "generated.gguf", trace, arguments.width)
            work = model.workload(arguments.prompt_tokens, arguments.tokens, arguments.clients)
        # Stock's default would copy the experts, and be killed.
        sides = cases.contenders(arguments, UNREPACKED)
        for limit in arguments.limits:
            cases.run(Case(f"In {limit / GIB:.3g} GiB", work, sides, limit), arguments.repeats)
