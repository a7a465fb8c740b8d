"""Tiny random block drafters in their published layouts, with what they must compute.

The backbone is transformers' DFlash. DFlash 2's filters are hooked into it, and the heads are written out.
"""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch.nn import functional

from tests.support.decoders import BLOCK_SIZE, BLOCKS_PER_REQUEST, MAX_NUM_SEQS, load
from tests.support.families import HIDDEN_SIZE, VOCAB_SIZE, unsettle
from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.modeling.base import LoadOptions
from thinkgate.engine.models.heads import load_block_model

LAYERS = {"hidden_size": HIDDEN_SIZE, "intermediate_size": 40, "num_hidden_layers": 2, "head_dim": 8}
LAYERS |= {"num_attention_heads": 6, "num_key_value_heads": 3, "rms_norm_eps": 1e-5}
LAYERS |= {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}
ROWS, MASK_TOKEN, RANK, GROUP, TAPS, TOP_K = 5, 300, 8, 4, 3, 6
OWN_KEYS = {
    "dflash": {},
    "dflash2": {
        "conv_kernel_size": TAPS,
        "conv_group_size": GROUP,
        "selector_rank": RANK,
        "selector_top_k": TOP_K,
    },
    "dspark": {"markov_rank": RANK, "enable_confidence_head": True, "confidence_head_with_markov": True},
}
ARCHITECTURES = {"dflash": "DFlashDraftModel", "dflash2": "DFlash2DraftModel", "dspark": "DSparkDraftModel"}


class TinyBlockDrafter:
    """`keys` go into its config. It has a reduced vocabulary in speculators' layout, where DFlash 2 cannot."""

    def __init__(self, folder, target, kind="dflash", layout="z-lab", read=(0, 2), window=None, **keys):
        if not hasattr(transformers, "MuseGlimmerAssistantModel"):
            pytest.skip("this transformers has no DFlash")
        torch.manual_seed(1)
        self.target, self.kind, self.read, self.window, self.keys = target, kind, read, window, keys
        from_anchor = layout == "deepspec" or (kind, layout) == ("dspark", "z-lab")
        self.first_row = int(not keys.get("sample_from_anchor", from_anchor))
        self.layer_types = ["sliding_attention" if window else "full_attention", "full_attention"]
        config = transformers.MuseGlimmerAssistantConfig(
            **LAYERS, layer_types=self.layer_types, target_layer_ids=list(read), initializer_range=0.2
        )
        self.backbone = unsettle(transformers.MuseGlimmerAssistantModel(config))
        names = {"encoder.fc.weight": "fc.weight", "encoder.output_norm_enc.weight": "hidden_norm.weight"}
        self.tensors = {names.get(name, name): tensor for name, tensor in self.backbone.state_dict().items()}
        reduced = layout == "speculators" and kind != "dflash2"
        self.ids = torch.arange(1, VOCAB_SIZE, 2) if reduced else torch.arange(VOCAB_SIZE)
        if reduced:
            self.tensors["d2t"] = self.ids - torch.arange(len(self.ids))
        if reduced or layout == "deepspec":
            self._add("lm_head.weight", len(self.ids), HIDDEN_SIZE)
        if layout == "deepspec":
            self._add("embed_tokens.weight", VOCAB_SIZE, HIDDEN_SIZE)
        self._add_heads()
        folder.mkdir(exist_ok=True)
        save_file(self.tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(self._config(layout)))

    def _add(self, name, *shape):
        self.tensors[name] = 0.3 * torch.randn(shape)

    def _add_heads(self):
        if self.kind == "dspark":
            self._add("markov_head.markov_w1.weight", VOCAB_SIZE, RANK)
            self._add("markov_head.markov_w2.weight", len(self.ids), RANK)
            self._add("confidence_head.proj.weight", 1, HIDDEN_SIZE + RANK)
            self.tensors["confidence_head.proj.bias"] = torch.tensor([2.5])
        if self.keys.get("markov_head_type") == "gated":
            self._add("markov_head.gate_proj.weight", RANK, HIDDEN_SIZE + RANK)
            self._add("markov_head.gate_proj.bias", RANK)
        if self.kind == "dflash2":
            self._add("candidate_selector.predecessor_codebook", VOCAB_SIZE, RANK)
            self._add("candidate_selector.successor_codebook", VOCAB_SIZE, RANK)
            self._add("candidate_selector.hidden_projection.weight", RANK, HIDDEN_SIZE)
            for index, layer in enumerate(self.backbone.layers):
                self._filter(f"layers.{index}.attention_conv", layer.input_layernorm, layer.self_attn.o_proj)
                self._filter(f"layers.{index}.mlp_conv", layer.post_attention_layernorm, layer.mlp)

    def _filter(self, name, norm, sublayer):
        self._add(f"{name}.base_kernel", 2, TAPS, HIDDEN_SIZE)
        self._add(f"{name}.kernel_projection.weight", 2 * TAPS * HIDDEN_SIZE // GROUP, HIDDEN_SIZE)
        kernels = []

        def convolve(side, values):
            rows = [
                sum(kernels[-1][row, side, tap] * values[0, row - tap] for tap in range(min(TAPS, row + 1)))
                for row in range(values.shape[1])
            ]
            return torch.stack(rows)[None]

        def after_norm(_, __, normed):
            deltas = normed[0] @ self.tensors[f"{name}.kernel_projection.weight"].T
            deltas = deltas.repeat_interleave(GROUP, 1).view(-1, 2, TAPS, HIDDEN_SIZE)
            kernels.append(self.tensors[f"{name}.base_kernel"] + deltas)
            return convolve(0, normed)

        norm.register_forward_hook(after_norm)
        sublayer.register_forward_hook(lambda _, __, output: convolve(1, output))

    def _config(self, layout):
        layers = LAYERS | {"model_type": "qwen3", "vocab_size": VOCAB_SIZE, "layer_types": self.layer_types}
        layers |= {"sliding_window": self.window, "use_sliding_window": bool(self.window)}
        own = OWN_KEYS[self.kind] | {"block_size": ROWS, "mask_token_id": MASK_TOKEN} | self.keys
        if layout == "speculators":
            own |= {
                "aux_hidden_state_layer_ids": [layer + 1 for layer in self.read],
                "draft_vocab_size": len(self.ids),
            }
            return own | {"speculators_model_type": self.kind, "transformer_layer_config": layers}
        own["target_layer_ids"] = self.read
        if layout == "deepspec":
            return layers | {"architectures": ["Qwen3DSparkModel"], "markov_rank": 0} | own
        return layers | {"architectures": [ARCHITECTURES[self.kind]], "dflash_config": own}

    def states(self, text, rows=ROWS):
        """[drafts, hidden size], for the block whose anchor is the last of `text`."""
        streams = self.target(
            torch.tensor([text[:-1]]), output_hidden_states=True, use_cache=False
        ).hidden_states
        table = self.tensors.get("embed_tokens.weight", self.target.get_input_embeddings().weight)
        embeddings = table[[text[-1]] + [MASK_TOKEN] * (rows - 1)] * self.keys.get("input_embedding_scale", 1)
        distances = len(text) - 1 + torch.arange(rows)[:, None] - torch.arange(len(text) - 1 + rows)
        both_ways = self.keys.get("causal") is False or self.keys.get("sliding_window_non_causal")
        near = (distances.abs() < (self.window or 1)) & ((distances >= 0) | bool(both_ways))
        masks = {"full_attention": None, "sliding_attention": near[None, None]}
        context = torch.cat([streams[layer + 1] for layer in self.read], -1)
        return self.backbone(embeddings[None], context, masks).last_hidden_state[0, self.first_row :]

    def logits(self, state, previous, allowed=None):
        """Over the target's vocabulary, for one row after the token `previous`."""
        tensors, cap = self.tensors, self.keys.get("final_logit_softcapping")
        own = tensors.get("lm_head.weight", self.target.lm_head.weight) @ state
        own = own * self.keys.get("output_multiplier", 1)
        own = cap * torch.tanh(own / cap) if cap else own
        if self.kind == "dspark":
            embedded = tensors["markov_head.markov_w1.weight"][previous]
            if "markov_head.gate_proj.weight" in tensors:
                embedded = embedded * self._linear("markov_head.gate_proj", state, embedded).sigmoid()
            own = own + tensors["markov_head.markov_w2.weight"] @ embedded
        logits = torch.full((VOCAB_SIZE,), -torch.inf).index_copy(0, self.ids, own)
        logits = logits if allowed is None else logits.masked_fill(~allowed, -torch.inf)
        if self.kind == "dflash2":
            query = tensors["candidate_selector.predecessor_codebook"][previous]
            query = query * (tensors["candidate_selector.hidden_projection.weight"] @ state)
            fit = tensors["candidate_selector.successor_codebook"] @ query
            logits = torch.where(logits >= logits.topk(TOP_K).values[-1], logits + fit, -torch.inf)
        return logits

    def confidence(self, state, previous):
        embedded = self.tensors["markov_head.markov_w1.weight"][previous]
        return self._linear("confidence_head.proj", state, embedded).sigmoid()[0]

    def _linear(self, name, *inputs):
        return functional.linear(
            torch.cat(inputs), self.tensors[f"{name}.weight"], self.tensors[f"{name}.bias"]
        )


def load_pair(target_folder, folder, **options):
    target = load(target_folder)
    options = LoadOptions(torch.device("cpu"), torch.float32, BLOCK_SIZE * BLOCKS_PER_REQUEST, **options)
    model = load_block_model(Checkpoint.find(str(folder)), target, options)
    model.allocate_cache(1 + MAX_NUM_SEQS * BLOCKS_PER_REQUEST, BLOCK_SIZE)
    return target, model
