"""Two processes on the CPU, under transformers' tensor-parallel plan."""

import os
import subprocess
import sys

import pytest
import torch
from torch import distributed

from tests.support.decoders import load, random_texts, reference_logits, served_logits
from tests.support.families import save, tiny_model
from thinkgate.engine.config import StartupError
from thinkgate.engine.distributed.shard import Shard

FAMILIES = ("granite", "glm4_moe", "qwen3_5_text")


def run_rank(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", GLOO_SOCKET_IFNAME="lo")
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    for family in FAMILIES:
        model = load(f"{folder}/{family}", shard=Shard(rank, 2))
        with torch.inference_mode():
            result = (served_logits(model, random_texts()), model.traits.kv_bytes_per_token)
        torch.save(result, f"{folder}/{family}.{rank}")
    distributed.destroy_process_group()


def test_two_ranks_give_the_logits_of_one_with_half_of_the_cache(tmp_path):
    hf_models = {family: tiny_model(family) for family in FAMILIES}
    for family, hf_model in hf_models.items():
        save(hf_model, tmp_path / family)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    ranks = [
        subprocess.Popen([sys.executable, __file__, str(rank), tmp_path], env=environment) for rank in (0, 1)
    ]
    try:
        assert [rank.wait(240) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    for family, hf_model in hf_models.items():
        logits, bytes_per_token = torch.load(tmp_path / f"{family}.0")
        torch.testing.assert_close(logits, reference_logits(hf_model, random_texts()), atol=1e-3, rtol=1e-3)
        assert bytes_per_token == pytest.approx(load(tmp_path / family).traits.kv_bytes_per_token / 2, abs=4)


@pytest.mark.parametrize(("family", "complaint"), [("granite", "does not divide"), ("gpt2", "cannot split")])
def test_a_split_that_cannot_be_made_is_refused(tmp_path, family, complaint):
    with pytest.raises(StartupError, match=complaint):
        load(save(tiny_model(family), tmp_path), shard=Shard(0, 3))


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), sys.argv[2])
