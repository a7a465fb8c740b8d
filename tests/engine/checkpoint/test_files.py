import pytest

from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.config import StartupError

KINDS = [
    (["tiny-Q4_K_M.gguf"], "is in GGUF.* serve a safetensors copy"),
    (["adapter_config.json", "adapter_model.safetensors"], "is a LoRA adapter.* merge it"),
    (["pytorch_model.bin"], "only pickles.* python -c"),
]


@pytest.mark.parametrize("part", ["config", "tokenizer"])
@pytest.mark.parametrize(("files", "message"), KINDS)
def test_a_folder_of_another_kind_is_named_whatever_is_read_first(tmp_path, files, message, part):
    for file in files:
        (tmp_path / file).write_text("{}")
    with pytest.raises(StartupError, match=message):
        getattr(Checkpoint.find(str(tmp_path), weights=False), part)


def test_pickles_beside_a_config_are_named_when_the_weights_are_wanted(tmp_path):
    for file in ("config.json", "pytorch_model.bin"):
        (tmp_path / file).write_text("{}")
    with pytest.raises(StartupError, match="only pickles"):
        Checkpoint.find(str(tmp_path))
    with pytest.raises(StartupError, match="only pickles"):
        _ = Checkpoint.find(str(tmp_path), weights=False).tensors


@pytest.mark.parametrize("name", ["./tiny.gguf", "someone/tiny-GGUF:Q4_K_M"])
def test_a_gguf_file_is_named_as_llama_cpp_would_be_given_it(name):
    with pytest.raises(StartupError, match="is in GGUF"):
        Checkpoint.find(name)
