"""Start-up with tuning, at Qwen3's sizes, on a GPU that is not there and whose times are scripted."""

import io
import shlex
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from tests.support.gpus import GPUS, QWEN3_06B, QWEN3_8B
from thinkgate.engine import ipc
from thinkgate.engine.config import EngineConfig, KernelFailure, SpeculativeConfig, StartupError
from thinkgate.engine.distributed import driver
from thinkgate.engine.distributed.commands import Choose, Forward, SkipKernels
from thinkgate.engine.distributed.worker import Worker
from thinkgate.engine.kernels.dispatch import kernels_for
from thinkgate.engine.kernels.tuning.choices import Choices
from thinkgate.engine.protocol import EngineCoreRequest, SamplingParams
from thinkgate.server.options.configure import settings_from
from thinkgate.server.options.flags import parse_serve

triton = pytest.importorskip("triton")
fake_cuda = pytest.importorskip("tests.support.fake_cuda")
kernel_table = pytest.importorskip("benchmarks.gpu_report.kernel_table")

META = torch.device("meta")
ONE_BAND = {"max_num_seqs": 2, "max_num_batched_tokens": 8, "max_model_len": 512}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return fake_cuda.save_hollow(tmp_path_factory.mktemp("model"), **QWEN3_06B | {"num_hidden_layers": 1})


def script(cublas, ours, int8=None):
    """Microseconds for each GEMM. Every other launch takes one."""

    def microseconds(name, arguments):
        if name != "_gemm":
            return cublas if name == "linear" else 1
        if isinstance(ours, Exception):
            raise ours
        return int8 if int8 and arguments["weight"].dtype == torch.int8 else ours

    return microseconds


@contextmanager
def serving(config, times, folder=None, name="H100"):
    with fake_cuda.FakeGpu(name, times, folder) as gpu:
        core = gpu.start(config)
        try:
            yield gpu, core
        finally:
            core.requests.close()


def serve(core, lengths):
    for number, length in enumerate(lengths):
        core.requests.add(EngineCoreRequest(str(number), [70 + number] * length, 50, SamplingParams()))
        core.requests.drain_inbox()
        core.step(lambda outputs, stats: None)
    core.step(lambda outputs, stats: None)


def gemm_kinds():
    chosen = kernels_for(META).choices.chosen
    return {str(each).split()[0] for (operation, _), each in chosen.items() if operation.name == "GEMM"}


def test_the_faster_gemm_serves_and_later_starts_keep_it_until_the_cache_is_damaged(small, tmp_path):
    config = EngineConfig(small, **ONE_BAND)
    with serving(config, script(cublas=9, ours=5), tmp_path) as (_, core):
        serve(core, [3, 20])
        assert gemm_kinds() == {"Triton"} and "kernels tuned in" in core.info.summary
    with serving(config, script(cublas=2, ours=5), tmp_path) as (_, core):
        serve(core, [3, 20])
        assert gemm_kinds() == {"Triton"} and "as tuned before (" in core.info.summary
    rows = [row for row in kernel_table.kernel_rows(tmp_path, 3e12) if row["Operation"].startswith("GEMM")]
    assert {row["us"] for row in rows} == {"5.0"} and all("cuBLAS" in row["Others, us"] for row in rows)

    [path] = tmp_path.glob("thinkgate/*.json")
    path.write_bytes(path.read_bytes()[:100])
    with serving(config, script(cublas=2, ours=5), tmp_path) as (_, core):
        assert gemm_kinds() == {"cuBLAS"} and "GEMM: 5 cuBLAS" in core.info.summary


@pytest.mark.parametrize(
    "ours", [fake_cuda.WRONG, RuntimeError("PTXAS error")], ids=["wrong", "uncompilable"]
)
def test_a_default_that_is_wrong_or_does_not_compile_never_serves(small, caplog, ours):
    with serving(EngineConfig(small, quantization="int4", **ONE_BAND), script(9, ours)) as (_, core):
        serve(core, [3, 20])
        assert gemm_kinds() == {"cuBLAS"}
    assert "is dropped for GEMM" in caplog.text


def test_an_error_in_the_tuner_itself_asks_for_a_start_without_it(small, monkeypatch):
    monkeypatch.setattr("thinkgate.engine.kernels.tuning.stopwatch.Stopwatch.copies", lambda *_: 1 / 0)
    with (
        pytest.raises(KernelFailure, match=r"Tuning failed \(ZeroDivisionError"),
        serving(EngineConfig(small, **ONE_BAND), script(9, 5)),
    ):
        pass


def test_no_autotune_takes_the_defaults_and_times_nothing(small, tmp_path):
    config = settings_from(parse_serve([small, "--no-autotune"])).engine
    with serving(replace(config, **ONE_BAND), script(cublas=9, ours=5), tmp_path) as (_, core):
        assert gemm_kinds() == {"cuBLAS"} and core.info.summary.endswith("default kernels")
    assert not list(tmp_path.iterdir())


def test_a_folder_that_cannot_be_written_costs_only_time(small, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (tmp_path / "file").touch()
    with serving(EngineConfig(small, **ONE_BAND), script(cublas=9, ours=5), tmp_path / "file"):
        assert gemm_kinds() == {"Triton"}
        assert triton.knobs.cache.dir.startswith(str(tmp_path / "thinkgate-kernels-"))
    assert caplog.text.count("cannot be written") == 2


@pytest.mark.parametrize("seconds", ["soon", "-1", "nan"])
def test_a_bad_time_limit_is_refused_by_name(small, monkeypatch, seconds):
    monkeypatch.setenv("THINKGATE_TUNING_SECONDS", seconds)
    with pytest.raises(StartupError, match="THINKGATE_TUNING_SECONDS is"), serving(EngineConfig(small), None):
        pass


@pytest.mark.parametrize(("int8", "rounded"), [(3, True), (7, False)])
def test_a_draft_model_gets_8_bit_weights_only_if_they_are_faster(small, tmp_path, int8, rounded):
    config = EngineConfig(
        small, speculative=SpeculativeConfig("draft_model", small, adaptive=False), **ONE_BAND
    )
    used = set()

    def watched(name, arguments):
        used.update([arguments["weight"].dtype] if name == "_gemm" else [])
        return script(9, 5, int8)(name, arguments)

    for eager in (False, True):  # The second start reads the cache, and shows its launches to the script.
        with serving(replace(config, enforce_eager=eager), watched, tmp_path) as (_, core):
            assert ("draft weights: int8" in core.info.summary) == rounded
            used.clear()
            serve(core, [3])
    assert (torch.int8 in used) == rounded


def test_a_draft_that_tuning_rounds_takes_no_more_memory_than_one_that_was_asked_to_be(small, monkeypatch):
    monkeypatch.setenv("THINKGATE_TUNING_SECONDS", "0")
    reserved = []

    def assemble(config, loaded, *_):
        assert "rounded to int8" in loaded.draft.traits.description
        reserved.append(loaded.platform.memory().reserved)
        raise InterruptedError

    monkeypatch.setattr("thinkgate.engine.startup.load.assemble", assemble)
    for scheme, times in ((None, script(9, 5, 3)), ("int8", None)):
        speculative = SpeculativeConfig("draft_model", small, adaptive=False, quantization=scheme)
        with (
            pytest.raises(InterruptedError),
            serving(EngineConfig(small, speculative=speculative, **ONE_BAND), times),
        ):
            pass
    assert reserved[0] <= reserved[1] + 20 * fake_cuda.MIB


def test_other_ranks_launch_nothing_while_rank_0_tunes_and_then_take_its_choices(small, monkeypatch):
    sent = []
    process = SimpleNamespace(send=lambda message: sent.append(ipc.read(io.BytesIO(message))))
    process.await_answer = lambda: None
    monkeypatch.setattr(driver, "WorkerProcess", lambda number: process)
    monkeypatch.setattr(driver, "open_store", lambda ranks: SimpleNamespace(port=0))
    monkeypatch.setattr(driver, "join_group", lambda *_: None)
    for name in ("broadcast", "all_reduce", "all_gather"):
        monkeypatch.setattr(torch.distributed, name, lambda *_: None)
    with serving(EngineConfig(small, tensor_parallel_size=2, **ONE_BAND), script(cublas=9, ours=5)):
        kernels_for(META).choices.clear()

    launched = []
    with fake_cuda.FakeGpu("H100", lambda name, _: launched.append(name) or 1), torch.inference_mode():
        join, *commands = sent
        model = driver.load_model(join.checkpoint, join.options)
        worker, chosen_at = (
            Worker(model, fake_cuda.FakePlatform(META)),
            list(map(type, commands)).index(Choose),
        )
        assert Forward in map(type, commands[:chosen_at]) and commands[chosen_at - 1] == SkipKernels(False)
        for command in commands[:chosen_at]:
            worker.execute(command)
        assert "_add_norm" not in launched
        launched.clear()
        for command in commands[chosen_at:]:
            worker.execute(command)
    assert "_gemm" in launched and "linear" not in launched


@pytest.mark.slow
def test_qwen3_8b_with_its_draft_starts_tuned_and_serves_on_nothing_but_tuned_kernels(tmp_path, monkeypatch):
    monkeypatch.setenv("THINKGATE_TUNING_SECONDS", "3600")
    shapes = {"Qwen/Qwen3-8B": QWEN3_8B, "Qwen/Qwen3-0.6B": QWEN3_06B}
    words = shlex.split("Qwen/Qwen3-8B --draft Qwen/Qwen3-0.6B --max-model-len 8192")
    words = [fake_cuda.save_hollow(tmp_path / w, **shapes[w]) if w in shapes else w for w in words]
    tuned, update = set(), Choices.update
    monkeypatch.setattr(Choices, "update", lambda self, chosen: tuned.update(chosen) or update(self, chosen))
    with serving(settings_from(parse_serve(words)).engine, script(9, 5, 3)) as (gpu, core):
        print(core.info.summary, gpu.counts)
        serve(core, [5, 40, 300, 3000, 7])
        chosen, hardware = kernels_for(META).choices.chosen, GPUS["H100"].gpu
        assert not [key for key in chosen.keys() - tuned if len(key[0].candidates(hardware, key[1])) > 1]
        assert "draft weights: int8" in core.info.summary and "attention" in core.info.summary
        assert gpu.memory.peak < 0.905 * gpu.memory.total
