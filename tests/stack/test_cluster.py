"""Two worker processes, and an array that is larger than the memory they are allowed."""

import hashlib
import runpy
from pathlib import Path

import numpy as np
import pytest
from ops.judge import assert_same

import lanewise as lw

pytestmark = pytest.mark.slow
da = pytest.importorskip("dask.array")

WORKER_BYTES = 450_000_000
SHAPE, CHUNKS = (14, 4, 2048, 2048), (1, 4, 512, 1024)


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    distributed = pytest.importorskip("distributed")
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            processes=True,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            memory_limit=WORKER_BYTES,
            local_directory=str(tmp_path_factory.mktemp("workers")),
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


def test_every_operator_on_an_array_larger_than_the_workers_memory(client):
    # Defined here so that they are sent by value: the workers cannot import this module.
    def pipeline(rate, tile=None):
        counts = lw.poisson(rate, seed=7, tile=tile, dtype="float32")
        x = lw.prelu(counts - 4.25, [0.1, 0.2, 0.3, 0.4], axis=1)
        x = lw.l2_pool(lw.avg_pool(x, 3, 2, 1), 3, 1, 1)
        return lw.cast(lw.max_pool(x, 3, 2, 1), "float16")

    def digest(x):
        return hashlib.sha256(np.ascontiguousarray(x)).hexdigest()

    rate = da.full(SHAPE, 4, dtype="float32", chunks=CHUNKS)
    assert rate.nbytes > 2 * WORKER_BYTES
    workers = set(client.nthreads())
    y = pipeline(rate)
    images = y.rechunk((1, -1, -1, -1), method="tasks")
    digests = images.map_blocks(
        lambda x: np.full((1,) * 4, digest(x)), chunks=(1,) * 4, dtype="U64"
    )
    digests, peaks, floor = da.compute(digests, lw.reduce_max(y, (0, 2, 3)), lw.reduce_min(y))
    assert set(client.nthreads()) == workers, "a worker ran out of memory and was replaced"

    extremes = []
    for number, found in enumerate(digests.ravel()):
        image = pipeline(np.full((1, *SHAPE[1:]), 4, "float32"), lw.Tile((number, 0, 0, 0), SHAPE))
        assert digest(image) == found
        extremes.append((lw.reduce_max(image, (0, 2, 3)), lw.reduce_min(image)))
    assert_same(np.max([peak for peak, _ in extremes], 0), peaks)
    assert floor == min(low for _, low in extremes)


def test_a_plan_runs_on_each_worker(client):
    x = np.linspace(0, 50, 999)
    plan = lw.plan(lw.poisson, x, seed=3)
    for worker in client.nthreads():
        assert_same(
            plan(x, stream=1), client.submit(plan, x, stream=1, workers=worker, pure=False).result()
        )


@pytest.mark.parametrize(("name", "function"), [("emccd", "frame"), ("infrared_ramp", "exposure")])
def test_a_fused_detector_gives_the_bits_of_the_single_call(client, name, function):
    script = Path(__file__).parents[2] / "examples" / f"{name}.py"
    detector = lw.fuse(runpy.run_path(str(script))[function])
    light = np.random.default_rng(0).uniform(0, 200, (256, 384))
    lazy = detector(da.from_array(light, (128, 192)), lw.Generator(1))
    assert_same(detector(light, lw.Generator(1)), client.compute(lazy).result())
