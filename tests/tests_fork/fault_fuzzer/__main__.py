"""The command line of `make fuzz-faults`. Exits with 1 if any seed fails."""

import argparse
import resource
import sys

from tests_fork import fault_fuzzer
from tests_fork.fault_fuzzer.elastic_scenario import draw_elastic_scenario
from tests_fork.fault_fuzzer.scenario import draw_scenario
from tests_fork.fault_fuzzer.search import find_failures

SEEDS_PER_REPORT = 100
ELASTIC_SEED_INTERVAL = 20


def _draw_any_scenario(seed, is_elastic):
    if is_elastic or (seed + 1) % ELASTIC_SEED_INTERVAL == 0:
        return draw_elastic_scenario(seed)
    return draw_scenario(seed)


def main() -> int:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=fault_fuzzer.__doc__, formatter_class=formatter)
    parser.add_argument("start", type=int, nargs="?", default=0, help="the first seed")
    parser.add_argument("stop", type=int, nargs="?", default=1000, help="one more than the last seed")
    parser.add_argument("--elastic", action="store_true", help="draw an elastic scenario for every seed")
    args = parser.parse_args()

    seeds = range(args.start, args.stop)
    failed_seeds = []
    for offset in range(0, len(seeds), SEEDS_PER_REPORT):
        seed_batch = seeds[offset : offset + SEEDS_PER_REPORT]
        for failure in find_failures([_draw_any_scenario(seed, args.elastic) for seed in seed_batch]):
            failed_seeds.append(failure.scenario.seed)
            print(failure, end="\n\n", flush=True)
        usage = [resource.getrusage(target) for target in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
        seconds = sum(process.ru_utime + process.ru_stime for process in usage)
        print(
            f"{offset + len(seed_batch)} seeds in {seconds:.0f} s of CPU time; failed: {sorted(failed_seeds)}",
            flush=True,
        )
    return int(bool(failed_seeds))


if __name__ == "__main__":
    sys.exit(main())
