"""Tiny random draft heads in their published layouts, each with a plain rendering of what it must compute."""

import json
import re
from dataclasses import replace

import torch
from safetensors.torch import save_file
from torch.nn import functional

from tests.support.decoders import BLOCK_SIZE, BLOCKS_PER_REQUEST, MAX_NUM_SEQS, load, make_batch
from tests.support.families import (
    COMMON,
    FAMILIES,
    HIDDEN_SIZE,
    VOCAB_SIZE,
    edit_config,
    edit_tensors,
    save,
    tiny_model,
)
from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.modeling.base import LoadOptions
from thinkgate.engine.models.heads import load_head

# The layer, the embedding's norm, the state's norm, the projections and the final norm.
LAYOUTS = {
    "deepseek": ("model.layers.{}.", "", "enorm", "hnorm", ["eh_proj"], "shared_head.norm"),
    "deepseek_v4": ("mtp.0.", "", "enorm", "hnorm", ["e_proj", "h_proj"], "norm"),
    "qwen": ("mtp.", "layers.0.", "pre_fc_norm_embedding", "pre_fc_norm_hidden", ["fc"], "norm"),
    "mimo": (
        "model.mtp_layers.0.",
        "",
        "token_layernorm",
        "hidden_layernorm",
        ["input_proj"],
        "final_layernorm",
    ),
}


class TinyMtp:
    """The head's layer is the last of a donor, one layer deeper than the target that is saved with it."""

    def __init__(self, folder, family, layout):
        settings = COMMON | FAMILIES[family]
        self.layout, self.depth = layout, settings["num_hidden_layers"]
        lists = {key: settings[key] for key in ("layer_types", "mlp_layer_types") if key in settings}
        kind = "sliding_attention" if layout == "deepseek_v4" else "full_attention"
        longer = {key: [*value, kind if key == "layer_types" else "moe"] for key, value in lists.items()}
        self.donor = tiny_model(family, num_hidden_layers=self.depth + 1, **longer)
        self.norms = [type(self.donor.model.norm)(HIDDEN_SIZE).requires_grad_(False) for _ in range(3)]
        for norm in self.norms:
            norm.weight += 0.3 * torch.randn(HIDDEN_SIZE)
        self.projection = 0.2 * torch.randn(HIDDEN_SIZE, 2 * HIDDEN_SIZE)
        save(self.donor, folder)
        edit_tensors(folder, self._lay_out)
        saved = json.loads((folder / "config.json").read_text())
        shorter = {key: value[:-1] for key, value in saved.items() if key.endswith("_types") and value}
        edit_config(folder, num_hidden_layers=self.depth, **shorter)

    def _lay_out(self, tensors):
        root, layer, embedding_norm, state_norm, projections, final_norm = LAYOUTS[self.layout]
        root, last = root.format(self.depth), rf"^(model\.)?(language_model\.)?layers\.{self.depth}\."
        tensors = {re.sub(last, root + layer, name): tensor for name, tensor in tensors.items()}
        for name, norm in zip((embedding_norm, state_norm, final_norm), self.norms, strict=True):
            tensors[f"{root}{name}.weight"] = norm.weight
        for name, part in zip(projections, self.projection.chunk(len(projections), 1), strict=True):
            tensors[f"{root}{name}.weight"] = part
        if self.layout == "deepseek_v4":
            self.mixer = {
                name: torch.randn_like(p) for name, p in self.donor.model.hc_head.named_parameters()
            }
            tensors |= {root + name.replace("hc_", "hc_head_"): tensor for name, tensor in self.mixer.items()}
        return tensors

    def target_states(self, text):
        stream = layer_inputs(self.donor, text)[self.depth]
        return stream if self.layout in ("mimo", "deepseek_v4") else self.donor.model.norm(stream)

    def __call__(self, tokens, states):
        """Logits, and the states for the next draft."""
        model, (embedding_norm, state_norm, final_norm) = self.donor.model, self.norms
        embeddings = model.embed_tokens(torch.tensor(tokens))
        if self.layout == "mimo":
            embeddings[0] = 0
        parts = [embedding_norm(embeddings), state_norm(states)]
        if self.layout == "deepseek_v4":
            for_embedding, for_state = self.projection.chunk(2, 1)
            inputs = (parts[0] @ for_embedding.T)[:, None] + parts[1] @ for_state.T
        else:
            inputs = torch.cat(parts[::-1] if self.layout == "mimo" else parts, 1) @ self.projection.T
        outputs = []
        with (
            model.layers[-1].register_forward_pre_hook(lambda _, given: (inputs[None], *given[1:])),
            model.layers[-1].register_forward_hook(lambda _, __, output: outputs.append(output)),
        ):
            model(torch.tensor([tokens]), use_cache=False)
        if self.layout == "deepseek_v4":
            mixed = torch.func.functional_call(model.hc_head, self.mixer, (outputs[0],))
            return self.donor.lm_head(final_norm(mixed[0])), outputs[0][0]
        return self.donor.lm_head(final_norm(outputs[0][0])), final_norm(outputs[0][0])


class TinyEagle3:
    """transformers' Llama layer, with the attention's input doubled. It knows every third token."""

    def __init__(self, folder, target, aux_layers=(1, 2, 2), style="eagle", own_embedding=False, **flags):
        self.target, self.aux_layers, self.flags = target, aux_layers, flags
        self.ids = torch.arange(1, VOCAB_SIZE, 3)
        self.llama = tiny_model("llama", seed=1, num_hidden_layers=1)
        self.layer = self.llama.model.layers[0]
        for name in "qkv":
            projection = getattr(self.layer.self_attn, f"{name}_proj")
            projection.weight.data = 0.2 * torch.randn(projection.out_features, 2 * HIDDEN_SIZE)
        self.embedding = (self.llama if own_embedding else target).get_input_embeddings()
        first = "layers.0." if style in ("speculators", "deepspec") else "midlayer."
        self.tensors = {first + name: tensor for name, tensor in self.layer.state_dict().items()}
        self.state_norm = f"{first}hidden_norm"
        multiples = {self.state_norm: 1, "norm": 1, "input_norm": 3} | {
            f"fc_norm.{layer}": 1 for layer in range(3)
        }
        self.tensors |= {f"{name}.weight": 0.5 + torch.rand(n * HIDDEN_SIZE) for name, n in multiples.items()}
        self.tensors |= {
            "fc.weight": 0.1 * torch.randn(HIDDEN_SIZE, len(aux_layers) * HIDDEN_SIZE),
            "lm_head.weight": 0.2 * torch.randn(len(self.ids), HIDDEN_SIZE),
            "d2t": self.ids - torch.arange(len(self.ids)),
        }
        if own_embedding:
            self.tensors["embed_tokens.weight"] = self.embedding.weight.data
        folder.mkdir(exist_ok=True)
        save_file(self.tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(self._config(style)))

    def _config(self, style):
        layers, own = self.llama.config.to_dict(), {"draft_vocab_size": len(self.ids)} | self.flags
        if style == "speculators":
            aux_layers = {"eagle_aux_hidden_state_layer_ids": self.aux_layers}
            return own | aux_layers | {"speculators_model_type": "eagle3", "transformer_layer_config": layers}
        if style == "deepspec":
            own["target_layer_ids"] = [layer - 1 for layer in self.aux_layers]
        if style == "specforge":
            own["eagle_config"] = {
                "eagle_aux_hidden_state_layer_ids": [layer - 1 for layer in self.aux_layers]
            }
        return layers | own

    def _norm(self, name, hidden):
        return functional.rms_norm(hidden, hidden.shape[-1:], self.tensors[f"{name}.weight"], 1e-6)

    def target_states(self, text):
        streams = [layer_inputs(self.target, text)[layer] for layer in self.aux_layers]
        if self.flags.get("fc_norm"):
            streams = [self._norm(f"fc_norm.{layer}", stream) for layer, stream in enumerate(streams)]
        joined = torch.cat(streams, 1)
        joined = self._norm("input_norm", joined) if self.flags.get("norm_before_fc") else joined
        return joined @ self.tensors["fc.weight"].T

    def __call__(self, tokens, states):
        normed = self._norm(self.state_norm, states)
        inputs = torch.cat([self.layer.input_layernorm(self.embedding(torch.tensor(tokens))), normed], 1)[
            None
        ]
        rope = self.llama.model.rotary_emb(inputs, torch.arange(len(tokens))[None])
        stream = normed if self.flags.get("norm_before_residual") else states
        stream = stream + self.layer.self_attn(inputs, position_embeddings=rope, attention_mask=None)[0][0]
        stream = stream + self.layer.mlp(self.layer.post_attention_layernorm(stream))
        logits = torch.full((len(tokens), VOCAB_SIZE), -torch.inf)
        logits[:, self.ids] = self._norm("norm", stream) @ self.tensors["lm_head.weight"].T
        return logits, self._norm("norm", stream) if self.flags.get("norm_output") else stream


def layer_inputs(hf_model, text):
    streams = []
    hooks = [
        layer.register_forward_pre_hook(lambda _, given: streams.append(given[0][0]))
        for layer in hf_model.model.layers
    ]
    hf_model(torch.tensor([text]), use_cache=False)
    for hook in hooks:
        hook.remove()
    return streams


def load_pair(method, folder, head_folder=None, dtype=torch.float32, **options):
    target = load(folder, dtype=dtype, **options)
    options = LoadOptions(torch.device("cpu"), dtype, BLOCK_SIZE * BLOCKS_PER_REQUEST, **options)
    head = load_head(method, Checkpoint.find(str(head_folder or folder)), target, options)
    head.allocate_cache(1 + MAX_NUM_SEQS * BLOCKS_PER_REQUEST, BLOCK_SIZE)
    return target, head


def drafted_logits(target, head, text, step=7):
    """As the engine drives a head, beside another sequence. The first drafts' logits at every position, and a
    second draft's after each step, whose position the next step writes again."""
    firsts, seconds = [], {}
    for start in range(0, len(text) - 2, step):
        end = min(start + step, len(text) - 2)
        other = (2, start, [5] * (end - start))
        hidden = target.forward(make_batch([other, (1, start, text[start:end])], padding=1))
        batch = make_batch([other, (1, start, text[start + 1 : end + 1])], padding=1)
        states = head.forward(replace(batch, states=head.project(hidden)))[end - start : -1]
        firsts.append(head.logits(states))
        second = head.forward(replace(make_batch([(1, end, [text[end + 1]])]), states=states[-1:]))
        seconds[end] = head.logits(second)[0]
    return torch.cat(firsts), seconds


def assert_drafts_match(target, head, reference, text):
    firsts, seconds = drafted_logits(target, head, text)
    states = reference.target_states(text[:-2])
    expected, own_states = reference(text[1:-1], states)
    torch.testing.assert_close(firsts, expected, atol=1e-3, rtol=1e-3)
    for end, logits in seconds.items():
        expected, _ = reference(text[1 : end + 2], torch.cat([states[:end], own_states[end - 1 : end]]))
        torch.testing.assert_close(logits, expected[-1], atol=1e-3, rtol=1e-3)
