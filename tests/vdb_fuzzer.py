"""Mutates small VDBs under a 4 GiB memory limit. Each must decode or raise CacheError within 10 CPU seconds.

python tests/vdb_fuzzer.py SEED ROUNDS [MORE_FILES...]
"""

import random
import resource
import sys
import time
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np

from vdb_samples import encode_as_type, make_exact_volume, merge_files
from vfx_stylize.caches.vdb import VdbCache, encode_vdb
from vfx_stylize.errors import CacheError

BOUNDARY_VALUES = [b"\0" * 4, b"\xff" * 4, b"\xff\xff\xff\x7f", b"\0\0\0\x80", b"\1\0\0\0", b"\0\0\xc0\x7f"]
BOUNDARY_VALUES += [b"\0\0\0\0\0\1\0\0", b"\3", b"\5"]


def make_seed_files():
    small, vectors = (
        make_exact_volume(shape=(9, 4, 4)),
        make_exact_volume(shape=(3, 9, 3, 3), world_from_index=np.eye(4)[[1, 0, 2, 3]]),
    )
    files = [
        encode_vdb([("density", small), ("vel", vectors)], provenance="x", up_axis="y"),
        encode_as_type(small, "Tree_float_5_4_3_HalfFloat", 3, name="a"),
        encode_as_type(vectors, "Tree_vec3d_5_4_3", 2, name="b"),
        encode_as_type(small, "Tree_half_5_4_3", 4, name="c"),
        encode_as_type(small, "Tree_int32_5_4_3", name="d"),
    ]
    return [*files, merge_files(files[4], files[1], files[2], stream=True)]


def mutate_bytes(data, offsets, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        offset = max(0, rng.choice(offsets) + rng.randint(-4, 4))
        word = rng.choice([rng.choice(BOUNDARY_VALUES), rng.randbytes(1), rng.randbytes(1), rng.randbytes(8)])
        data[offset : offset + rng.choices([len(word), 0, len(data)], [20, 1, 1])[0]] = word
    return bytes(data)


def round_trip_file(data):
    cache = VdbCache("fuzzed", data)
    volumes = {index: replace(cache.read_volume(index)) for index, grid in enumerate(cache.grids) if not grid.refusal}
    result = cache.encode_with_edits(volumes, "fuzzed")
    try:
        reopened = VdbCache("saved", result)
        for index, volume in volumes.items():
            assert reopened.read_volume(index).active.sum() == volume.active.sum()
    except CacheError as error:
        raise AssertionError("the re-encoded file cannot be read") from error


def fuzz_files(seed, iteration_count, files):
    """Return the number of mutants that raise CacheError."""
    rng, rejected_count = random.Random(seed), 0
    # Most of a small file is empty masks, so mutate near non-zero bytes.
    targets = [(data, np.flatnonzero(np.frombuffer(data, np.uint8)).tolist()) for data in files]
    for iteration in range(iteration_count):
        mutant, start = mutate_bytes(*rng.choice(targets), rng), time.process_time()
        try:
            round_trip_file(mutant)
        except CacheError:
            rejected_count += 1
        assert time.process_time() - start < 10, f"iteration {iteration} exceeded 10 CPU seconds"
    return rejected_count


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
    warnings.simplefilter("error")
    print(
        fuzz_files(
            int(sys.argv[1]), int(sys.argv[2]), make_seed_files() + [Path(name).read_bytes() for name in sys.argv[3:]]
        )
    )
