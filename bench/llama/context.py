"""A model that fits in memory, with ever longer contexts: expertd against stock and any peers."""

from pathlib import Path

from bench.support import cases, comparison
from bench.support.cases import UNREPACKED, Case
from bench.support.runs import Contender
from bench.support.workloads import prose_workload


def main() -> None:
    parser = comparison.parser("context", __doc__, repeats=3)
    add = parser.add_argument
    add("model", type=Path)
    add("--lengths", type=int, nargs="+", default=[512, 8000], help="in tokens (default: %(default)s)")
    add("--tokens", type=int, default=256, help="to generate (default: %(default)s)")
    add("--busy", type=int, default=0, metavar="N", help="beside this many busy loops")
    cases.add_contenders(parser)
    arguments = parser.parse_args()
    sides = cases.contenders(arguments, Contender("stock"), UNREPACKED)
    with comparison.workspace():
        for length in arguments.lengths:
            work = prose_workload(arguments.model, length, arguments.tokens)
            cases.run(Case(f"{length} tokens", work, sides, busy_loops=arguments.busy), arguments.repeats)
