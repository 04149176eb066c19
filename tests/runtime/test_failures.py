"""A request that fails at any point leaves the pipeline right for the next.

A point is the start of a call that the package's code makes, or the return from one into C. That is where
Python delivers an interrupt, and where memory runs out. The points are found by watching a request. Each run
tries one from each file that the test names, and SURGERY_TEST_FAILURES=N tries up to N from every file.
"""

import collections
import contextlib
import copy
import os
import random
import sys
from pathlib import Path

import diffusers
import pytest
import torch

import surgery
from scripts.benchmark import models, whole_pipelines
from surgery import torch_private
from surgery.cuda import driver, recording
from surgery.engine import replay
from surgery.runtime import recovery
from tests.cuda.conftest import pretended, stand_in  # noqa: F401
from tests.ops.gemm_cases import make_case
from tests.support.recorded_graphs import recorded_graphs

PACKAGE = str(Path(surgery.__file__).parent)
FOR_EACH_FILE = int(os.environ.get("SURGERY_TEST_FAILURES", 0))
ERRORS = (KeyboardInterrupt, torch.OutOfMemoryError)


@contextlib.contextmanager
def at_each_point(visit):
    def watch(frame, event, argument):
        # No Python program can make good an interrupt that keeps `__exit__` from starting.
        caller = frame.f_back if event == "call" and frame.f_code.co_name != "__exit__" else None
        caller = frame if event == "c_return" else caller
        if caller is not None and caller.f_code.co_filename.startswith(PACKAGE):
            visit((caller.f_code.co_filename.removeprefix(PACKAGE), caller.f_lineno, caller.f_lasti))

    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(None)


def spoiled_points(fresh, request, then, files):
    """The points at which a failed `request(fresh())` changes what `then` gives."""
    expected, visits = then(fresh()), collections.Counter()
    subject = fresh()
    with at_each_point(lambda point: visits.update([point])):
        request(subject)
    by_file, rng, spoiled = collections.defaultdict(list), random.Random(0), []
    for point in visits:
        by_file[Path(point[0]).stem].append(point)
    assert set(files.split()) <= set(by_file)
    for points in by_file.values() if FOR_EACH_FILE else map(by_file.get, files.split()):
        for point in rng.sample(points, min(len(points), FOR_EACH_FILE or 1)):
            subject, error, left = fresh(), rng.choice(ERRORS), [rng.randint(1, visits[point])]

            def fail(reached, point=point, error=error, left=left):
                left[0] -= reached == point
                if not left[0]:
                    raise error

            with contextlib.suppress(error), at_each_point(fail):
                request(subject)
            assert recording.current.recorder is None and torch.is_grad_enabled(), point
            assert not torch_private.in_dispatch_mode() and not torch_private.function_modes(), point
            if then(subject) != expected:
                spoiled.append(point)
    return spoiled


@pytest.fixture(scope="module")
def model():
    tiny = models.tiny("flux", blocks=2, attention_head_dim=32, axes_dims_rope=(8, 12, 12))
    return surgery.optimize(models.build(tiny, dtype=torch.float32))


def draw(pipe, seed):
    rng = torch.Generator().manual_seed(seed)
    prompt = dict(prompt_embeds=torch.randn(1, 3, 64, generator=rng), pooled_prompt_embeds=torch.zeros(1, 32))
    sizes = dict(height=32, width=32, num_inference_steps=3)
    return pipe(**prompt, **sizes, generator=rng, output_type="latent")[0].tolist()


def with_a_step_cache(model):
    model.enable_cache(diffusers.FirstBlockCacheConfig(threshold=1e9))  # only a first step is computed


def with_offloading(model):
    model.enable_group_offload(torch.device("cpu"), offload_type="leaf_level")


def pipelines(model, prepare):
    def fresh():
        prepare(own := copy.deepcopy(model))
        return whole_pipelines.pipeline("flux", own)

    return fresh


@pytest.mark.parametrize(
    ("prepare", "files"),
    [
        (lambda model: surgery.configure(model, cuda_graph=True), "graphs replay recording binding guard"),
        (with_offloading, "offload"),
        (with_a_step_cache, "replay fused"),
    ],
    ids=["recordings and graphs", "offloading", "a step cache"],
)
def test_the_next_request_is_right(model, monkeypatch, prepare, files):
    monkeypatch.setattr(replay, "pays", lambda x: True)
    with recorded_graphs():
        assert (
            spoiled_points(pipelines(model, prepare), lambda p: draw(p, 0), lambda p: draw(p, 1), files) == []
        )


@pytest.mark.parametrize("tidied", [True, False])
def test_a_step_cache_forgets_a_request_that_failed_outside_the_model(model, monkeypatch, tidied):
    pipe = pipelines(model, with_a_step_cache)()
    expected = draw(pipe, 1)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(pipe.scheduler, "step", lambda *_, **__: 1 / 0)
        if not tidied:
            patch.setattr(recovery, "is_loaded", lambda _: False)
        draw(pipe, 0)
    assert (draw(pipe, 1) == expected) == tidied


def test_compiling_tuning_and_preparing_a_launch(pretended, stand_in, monkeypatch, tmp_path):  # noqa: F811
    from surgery.cuda import builds
    from surgery.ops import gemm
    from surgery.ops.gemm import tuning
    from tests.cuda.pretended import forget_kernels

    monkeypatch.setenv("SURGERY_COMPILE_THREADS", "0")
    x, weight = make_case(("e4m3", "nvfp4"), (1, 600, 128), 256, torch.bfloat16)
    caches = iter(range(10**6))

    def fresh():
        monkeypatch.setenv("SURGERY_CACHE", str(tmp_path / str(next(caches))))
        forget_kernels()
        tuning._choices.clear()
        builds._builds.clear()
        return gemm.Gemm(torch.bfloat16, "hopper", timed=True)

    def launches(multiply):
        for _ in range(3):  # tuned, prepared, and started as prepared
            stand_in.launches.clear()
            multiply(x, weight)
        return [(launch.name, launch.grid) for launch in stand_in.launches], list(tuning.choices().values())

    with pretended.holding_tensors(), driver.made_current(pretended.device.index):
        assert (
            spoiled_points(fresh, launches, launches, "select tuning builds disk_cache prepared launch") == []
        )


@pytest.mark.gpu
@pytest.mark.parametrize("cuda_graph", [False, True])
def test_on_a_gpu(cuda_graph):
    packed = surgery.optimize(models.build(models.tiny("flux", blocks=2), "cuda"), gemm="fixed")
    inputs = [models.step_inputs(packed, models.Case("flux", 1, 4, 4, 8), seed) for seed in range(2)]

    def fresh():
        surgery.configure(own := copy.deepcopy(packed), cuda_graph=cuda_graph)
        return own

    def steps(model, given):
        with torch.no_grad():
            return [model(**given).sample.tolist() for _ in range(4)]

    files = "replay recording launch prepared guard binding" + " graphs" * cuda_graph
    assert spoiled_points(fresh, lambda m: steps(m, inputs[0]), lambda m: steps(m, inputs[1]), files) == []
