"""The command line of `make fuzz`. Exits with 1 if any program differs from upstream."""

import argparse
import resource
import sys
from collections import Counter

from tests_fork import fuzzer
from tests_fork.fuzzer.program_spec import VARIANTS, ProgramSpec
from tests_fork.fuzzer.search import Fuzzer


def main() -> int:
    parser = argparse.ArgumentParser(description=fuzzer.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("start", type=int, nargs="?", default=0, help="the first seed")
    parser.add_argument("stop", type=int, nargs="?", default=2000, help="one more than the last seed")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2], help="the numbers of ranks to draw from")
    parser.add_argument("--variants", help="comma-separated variants, or 'none', instead of random ones")
    parser.add_argument("--add", choices=sorted(VARIANTS), metavar="VARIANT", help="add to each compatible program")
    parser.add_argument(
        "--claiming", help="run only the seeds with a variant that claims this component, such as 'sharding'"
    )
    parser.add_argument("--no-shrink", action="store_true", help="report a program with all of its variants")
    parser.add_argument("--timeout", type=float, default=15, help="the time limit per program, in seconds")
    parser.add_argument("--verbose", action="store_true", help="print discarded programs too, and tracebacks")
    args = parser.parse_args()
    fixed_variants = None if args.variants is None else set(args.variants.split(",")) - {"none"}
    if unknown := (fixed_variants or set()) - VARIANTS.keys():
        parser.error(f"unknown variants: {', '.join(sorted(unknown))}. Choose from: {', '.join(sorted(VARIANTS))}")

    counts_by_kind = Counter()
    counts_by_cause = Counter()
    with Fuzzer(args.timeout) as program_fuzzer:
        for seed in range(args.start, args.stop):
            spec = ProgramSpec.from_seed(seed, tuple(args.ranks))
            if args.claiming and not any(args.claiming in VARIANTS[name].claims for name in spec.variants):
                continue
            if args.add:
                others = set(spec.variants) - {args.add}
                if any(VARIANTS[args.add].conflicts_with(VARIANTS[name]) for name in others):
                    continue
                spec = spec.with_variants({*others, args.add})
            result = program_fuzzer.compare_program(
                spec if fixed_variants is None else spec.with_variants(fixed_variants)
            )
            counts_by_kind[result.kind] += 1
            if result.kind == "different":
                result = result if args.no_shrink else program_fuzzer.shrink(result)
                counts_by_cause[",".join(result.spec.variants) or "none"] += 1
            if result.kind == "different" or (args.verbose and result.kind == "discarded"):
                print(result, f"\n{result.details}" if args.verbose else "", flush=True)
    for cause, count in counts_by_cause.most_common():
        print(f"{count:>5} x {cause}")
    usage = [resource.getrusage(target) for target in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    counts = ", ".join(f"{counts_by_kind[kind]} {kind}" for kind in ("same", "different", "discarded"))
    print(f"{counts}, in {sum(part.ru_utime + part.ru_stime for part in usage):.0f} s of CPU time")
    return int(counts_by_kind["different"] > 0)


if __name__ == "__main__":
    sys.exit(main())
