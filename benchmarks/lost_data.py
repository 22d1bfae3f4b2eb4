"""Times `InvalidBatchRecorder.summarize` on a small and a large list: `python -m benchmarks.lost_data`."""

import json
import random
import tempfile
import time
from pathlib import Path

from benchmarks.common import print_table
from lightning.pytorch.callbacks import InvalidBatchRecorder

LINE_COUNTS = (100, 1_000_000)
BATCH_SIZES = (1, 32)
EPOCH_COUNT = 10
DATASET_SIZE = 10_000_000


def _write_list(directory: str, line_count: int, batch_size: int) -> None:
    """Writes `line_count` invalid batches. Every epoch has the same bad samples, among other random samples."""
    generator = random.Random(0)
    bad_indices = generator.sample(range(DATASET_SIZE), line_count // EPOCH_COUNT)
    with Path(directory, "lost-v1-rank=0.jsonl").open("w") as file:
        for epoch in range(EPOCH_COUNT):
            for batch_idx, bad_index in enumerate(bad_indices):
                indices = [bad_index, *generator.choices(range(DATASET_SIZE), k=batch_size - 1)]
                line = {
                    "stage": "train",
                    "epoch": epoch,
                    "global_step": epoch * len(bad_indices) + batch_idx,
                    "batch_idx": batch_idx,
                    "rank": 0,
                    "reason": "nan",
                    "error": None,
                    "indices": indices,
                    "base_indices": indices,
                    "sample_ids": None,
                }
                print(json.dumps(line), file=file)


def _measure_summary(line_count: int, batch_size: int) -> list[str]:
    """Returns a table row with the CPU time of `summarize`, and that of only parsing the same lines."""
    with tempfile.TemporaryDirectory() as directory:
        _write_list(directory, line_count, batch_size)
        start = time.process_time()
        with next(Path(directory).iterdir()).open() as file:
            for line in file:
                json.loads(line)
        parse_seconds = time.process_time() - start
        start = time.process_time()
        summary = InvalidBatchRecorder.summarize(directory)
        seconds = time.process_time() - start
    counts = (line_count, batch_size, line_count // EPOCH_COUNT, len(summary.suspect_indices))
    return [*map(str, counts), f"{seconds:.3f}", f"{seconds / parse_seconds:.1f}"]


def main() -> None:
    rows = [_measure_summary(line_count, batch_size) for line_count in LINE_COUNTS for batch_size in BATCH_SIZES]
    header = ["lines", "samples per line", "bad samples", "suspects", "seconds", "against `json.loads`"]
    print_table("summarize: CPU time", header, rows)


if __name__ == "__main__":
    main()
