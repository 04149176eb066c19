"""`gemm="auto"`: what it times, when, and what it remembers."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from surgery.cuda import recording
from surgery.ops.gemm import tuning
from tests.ops import interpreter
from tests.ops.gemm_cases import ROUTES, check, gemm_for, make_case, move

Method = pytest.importorskip("surgery.ops.gemm.methods").Method
BF16 = torch.bfloat16
FP8_MODE, NVFP4_MODE, BF16_MODE = ROUTES[0], ROUTES[2], ROUTES[3]


@pytest.fixture(autouse=True)
def nothing_remembered(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setenv("SURGERY_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(tuning, "_choices", {})


def first_rows(x, rows):
    return x._replace(codes=x.codes[:, :rows])


class TestWhatIsTimed:
    """On a pretended Hopper, where methods only leave their names and the last contender is the fastest."""

    @pytest.fixture(autouse=True)
    def pretend(self, monkeypatch):
        self.ran, self.timed = [], []

        def measure(candidates):
            self.timed.append(list(candidates))
            return {name: 0.5**place for place, name in enumerate(candidates)}

        interpreter.bind_on_the_cpu(monkeypatch, 90, 132)
        interpreter.expand_by_the_reference(monkeypatch)
        monkeypatch.setattr(Method, "run", lambda method, call: self.ran.append(method.name))
        monkeypatch.setattr(tuning, "measure", measure)
        monkeypatch.setattr("surgery.ops.gemm.agreement.require", lambda *arguments: None)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "GPU")
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
        monkeypatch.setattr("surgery.ops.gemm.select.torch.cuda.device", contextlib.nullcontext)

    def test_once_for_each_power_of_two_over_512_rows(self):
        x, weight = make_case(FP8_MODE, (1, 2049, 64), 256, BF16)
        gemm, timings = gemm_for(BF16), []
        for rows in (1, 77, 512, 513, 700, 1024, 1025, 2048, 600, 2049):
            gemm(first_rows(x, rows), weight)
            timings.append(len(self.timed))
        assert timings == [0, 0, 0, 1, 1, 1, 2, 2, 2, 3]
        assert [shape.most_rows for shape in tuning.choices()] == [1024, 2048, 4096]
        assert [name.split()[0] for name in self.ran] == ["hopper"] * 3 + ["cublas"] * 7

    def test_layers_that_are_alike_share_a_timing(self):
        for columns in (256, 256, 384):
            gemm_for(BF16)(*make_case(FP8_MODE, (1, 600, 64), columns, BF16))
        assert [shape.columns for shape in tuning.choices()] == [256, 384] and len(self.timed) == 2

    @pytest.mark.parametrize(("backend", "kernel"), [("fixed", "hopper"), ("triton",) * 2, ("cublas",) * 2])
    def test_the_other_options_time_nothing(self, backend, kernel):
        gemm_for(BF16, backend)(*make_case(FP8_MODE, (1, 600, 64), 256, BF16))
        assert not self.timed and self.ran[0].startswith(kernel)

    @pytest.mark.parametrize("route", [BF16_MODE, NVFP4_MODE, (None, "fp8")], ids=str)
    def test_a_timing_never_hands_16_bit_operands_to_the_library(self, route):
        gemm_for(BF16)(*make_case(route, (1, 4096, 64), 3072, BF16))
        (contenders,) = self.timed
        assert "cublas" not in contenders and self.ran[0].startswith("triton")

    def test_nothing_is_timed_or_remembered_during_capture(self, monkeypatch):
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        gemm_for(BF16)(*make_case(FP8_MODE, (1, 600, 64), 256, BF16))
        assert self.ran[0].startswith("hopper") and not self.timed and not tuning.choices()

    def test_threads_that_meet_a_shape_together_come_to_one_choice(self, monkeypatch):
        def measure(candidates):  # a second timing would find another winner
            self.timed.append(list(candidates))
            gain = 0.5 if len(self.timed) == 1 else 2
            time.sleep(0.05)
            return {name: gain**place for place, name in enumerate(candidates)}

        monkeypatch.setattr(tuning, "measure", measure)
        case, gemm = make_case(FP8_MODE, (1, 600, 64), 256, BF16), gemm_for(BF16)
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda _: gemm(*case), range(4)))
        assert len(self.timed) == 1 and self.ran == ["cublas"] * 4

    def test_a_choice_that_names_no_method_is_made_again(self):
        case = make_case(FP8_MODE, (1, 600, 64), 256, BF16)
        gemm_for(BF16)(*case)
        tuning._choices.update(dict.fromkeys(tuning._choices, "triton 1x1x1/1"))
        gemm_for(BF16)(*case)
        assert len(self.timed) == 2 and list(tuning.choices().values()) == ["cublas"]

    def test_a_call_that_was_timed_is_not_recorded(self):
        x, weight = make_case(("e4m3", "fp8"), (1, 600, 64), 256, BF16)
        recordings = [
            recording.record(lambda: gemm_for(BF16)(x, weight).dense, [x.codes], [])[1] for _ in range(2)
        ]
        assert recordings[0] is None and recordings[1] is not None


class TestMemory:
    SHAPE = tuning.Shape("GPU", "fp8", "bfloat16", 1024, 3072, 3072, 1, "dense")
    CANDIDATES = dict.fromkeys((tuning.DEFAULT, "cublas"))

    @pytest.fixture(autouse=True)
    def timings(self, monkeypatch):
        timings = []
        monkeypatch.setattr(tuning, "measure", lambda candidates: timings.pop())
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
        return timings

    def known_to_a_new_process(self):
        tuning._choices.clear()
        return tuning.known(self.SHAPE)

    def test_a_choice_survives_and_a_damaged_one_is_forgotten(self, timings, tmp_path):
        timings.append({tuning.DEFAULT: 2.0, "cublas": 1.0})
        assert tuning.choose(self.SHAPE, self.CANDIDATES) == "cublas"
        assert self.known_to_a_new_process() == "cublas" and tuning.choices() == {self.SHAPE: "cublas"}
        assert tuning.known(self.SHAPE._replace(gpu="another")) is None
        (file,) = (tmp_path / "cache" / "gemm").iterdir()
        file.write_bytes(b"\xff\x00")
        assert self.known_to_a_new_process() is None

    def test_a_tie_goes_to_the_fixed_rule(self, timings):
        timings.append({tuning.DEFAULT: 1.0, "cublas": 0.999})
        assert tuning.choose(self.SHAPE, self.CANDIDATES) == tuning.DEFAULT

    def test_without_a_writable_cache_the_process_remembers(self, timings, tmp_path):
        (tmp_path / "cache").touch()
        timings.append({tuning.DEFAULT: 2.0, "cublas": 1.0})
        with pytest.warns(UserWarning, match="SURGERY_CACHE"):
            tuning.choose(self.SHAPE, self.CANDIDATES)
        assert tuning.known(self.SHAPE) == "cublas"


@pytest.mark.gpu
def test_auto_times_once_and_remembers(monkeypatch):
    case = make_case(FP8_MODE, (1, 777, 128), 256, BF16)
    for _ in range(2):  # the second time as a new process, which must not measure
        monkeypatch.setattr(tuning, "_choices", {})
        check("cuda", *case, BF16)
        monkeypatch.setattr(tuning, "measure", None)
        assert [shape.most_rows for shape in tuning.choices()] == [1024]


@pytest.mark.gpu
def test_fifty_lengths_neither_time_nor_synchronize(monkeypatch):
    x, weight = move(make_case(FP8_MODE, (1, 1024, 128), 256, BF16), "cuda")
    gemm, lengths = gemm_for(BF16), range(23, 1023, 20)
    whole = gemm(x, weight).dense
    monkeypatch.setattr(tuning, "measure", None)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = [gemm(first_rows(x, rows), weight).dense for rows in lengths]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(results) == 50 and len(tuning.choices()) == 1
    for rows, result in zip(lengths, results, strict=True):
        torch.testing.assert_close(result, whole[:, :rows], rtol=0.02, atol=0.02)
