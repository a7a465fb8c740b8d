"""DFlash on transformers' own backbone, and DSpark's heads on top of it."""

import json

import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional
from transformers import MuseGlimmerAssistantConfig, MuseGlimmerAssistantModel

from benchmarks.train_drafters.texts import TEMPERATURE, aux_layers

BLOCK_SIZE, DEPTH, ANCHORS, MARKOV_RANK = 8, 2, 32, 64
DECAY = 4.0
"""The weight of a draft in the loss falls by e over this many places."""
SHAPES = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim")


class BlockDrafter(nn.Module):
    def loss(self, text):
        """Against the target's distribution after the true tokens, for blocks at random anchors."""
        length, places = text.tokens.shape[1], torch.arange(BLOCK_SIZE - 1)
        anchors = text.reply_start + torch.randperm(length - text.reply_start)[:ANCHORS]
        before = anchors[:, None] + places
        weights = (-places / DECAY).exp() * (before < length - 1)
        before = before.clamp(max=length - 1)
        wanted = (text.final[0, before] @ self.matrix.T / TEMPERATURE).softmax(-1)
        losses = self.losses(self.states(text, anchors), text.tokens[0, before], wanted)
        return (losses * weights).sum() / weights.sum().clamp(min=1)

    def save(self, source, folder):
        folder.mkdir(parents=True, exist_ok=True)
        save_file(self.tensors(), folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(self.document(), indent=2))


class DFlash(BlockDrafter):
    def __init__(self, hf_model, ids):
        super().__init__()
        config = hf_model.config
        self.layer_config = {
            key: getattr(config, key) for key in (*SHAPES, "rms_norm_eps", "rope_parameters")
        }
        self.layer_config |= {"num_hidden_layers": DEPTH, "layer_types": ["full_attention"] * DEPTH}
        self.aux_layers, self.mask_token = aux_layers(config), config.vocab_size - 1
        self.backbone = MuseGlimmerAssistantModel(
            MuseGlimmerAssistantConfig(**self.layer_config, target_layer_ids=self.aux_layers)
        )
        self.backbone.norm.load_state_dict(hf_model.model.norm.state_dict())
        self.embeddings, self.ids, self.matrix = (
            hf_model.model.embed_tokens.weight.data,
            ids,
            hf_model.lm_head.weight[ids],
        )

    def states(self, text, anchors):
        """[anchors, drafts, hidden size]. A block sees the text before its anchor, and itself."""
        context = torch.arange(text.tokens.shape[1])
        tokens = torch.full((len(anchors), BLOCK_SIZE), self.mask_token)
        tokens[:, 0] = text.tokens[0, anchors]
        owners = torch.arange(len(anchors)).repeat_interleave(BLOCK_SIZE)
        visible = torch.cat([context < anchors[owners, None], owners == owners[:, None]], 1)[None, None]
        positions = torch.cat([context, (anchors[:, None] + torch.arange(BLOCK_SIZE)).flatten()])
        output = self.backbone(
            self.embeddings[tokens.view(1, -1)], text.aux_states, {"full_attention": visible}, positions[None]
        )
        return output.last_hidden_state.view(len(anchors), BLOCK_SIZE, -1)[:, 1:]

    def losses(self, states, previous, wanted):
        return cross_entropy(states @ self.matrix.T, wanted)

    def tensors(self):
        names = {"encoder.fc.weight": "fc.weight", "encoder.output_norm_enc.weight": "hidden_norm.weight"}
        tensors = {names.get(name, name): tensor for name, tensor in self.backbone.state_dict().items()}
        return tensors | {"lm_head.weight": self.matrix, "d2t": self.ids - torch.arange(len(self.ids))}

    def document(self):
        layers = self.layer_config | {"model_type": "qwen3", "vocab_size": len(self.embeddings)}
        return {
            "speculators_model_type": "dflash",
            "block_size": BLOCK_SIZE,
            "mask_token_id": self.mask_token,
            "aux_hidden_state_layer_ids": self.aux_layers,
            "draft_vocab_size": len(self.ids),
            "transformer_layer_config": layers,
        }


class DSpark(BlockDrafter):
    """It goes on training the backbone that it is given."""

    def __init__(self, dflash):
        super().__init__()
        self.dflash, self.states, self.matrix = dflash, dflash.states, dflash.matrix
        # A row for each token of the reduced vocabulary, and one for all the others.
        self.rows = torch.full((len(dflash.embeddings),), len(dflash.ids))
        self.rows[dflash.ids] = torch.arange(len(dflash.ids))
        self.markov_w1 = nn.Embedding(len(dflash.ids) + 1, MARKOV_RANK)
        self.markov_w2 = nn.Linear(MARKOV_RANK, len(dflash.ids), bias=False)
        self.confidence = nn.Linear(self.matrix.shape[1] + MARKOV_RANK, 1)
        nn.init.zeros_(self.markov_w2.weight)

    def losses(self, states, previous, wanted):
        embedded = self.markov_w1(self.rows[previous])
        logits = states @ self.matrix.T + self.markov_w2(embedded)
        overlap = (logits.detach() / TEMPERATURE).softmax(-1).minimum(wanted).sum(-1).clamp(max=1)
        confidence = self.confidence(torch.cat([states, embedded], -1))[..., 0]
        doubt = functional.binary_cross_entropy_with_logits(confidence, overlap, reduction="none")
        return cross_entropy(logits, wanted) + doubt

    def tensors(self):
        return self.dflash.tensors() | {
            "markov_head.markov_w1.weight": self.markov_w1.weight.data[self.rows].bfloat16(),
            "markov_head.markov_w2.weight": self.markov_w2.weight.data,
            **self.confidence.state_dict(prefix="confidence_head.proj."),
        }

    def document(self):
        own = {"speculators_model_type": "dspark", "markov_rank": MARKOV_RANK, "sample_from_anchor": False}
        return self.dflash.document() | own


def cross_entropy(logits, wanted):
    return -(wanted * (logits / TEMPERATURE).log_softmax(-1)).sum(-1)
