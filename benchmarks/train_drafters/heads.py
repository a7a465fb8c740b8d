"""An MTP head and an EAGLE-3 head, each from a copy of the target's last layer."""

import copy
import json
import shutil

import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional

from benchmarks.train_drafters.texts import TEMPERATURE, aux_layers


class Head(nn.Module):
    def __init__(self, hf_model, ids):
        super().__init__()
        self.config, self.ids, self.matrix = hf_model.config, ids, hf_model.lm_head.weight[ids]
        self.embeddings, self.rope = hf_model.model.embed_tokens.weight.data, hf_model.model.rotary_emb

    def loss(self, text):
        """Against the target's distribution, for three drafts, each made from the state of the one before."""
        states, total = self.project(text), 0
        wanted = (text.final[0, text.reply_start :] @ self.matrix.T / TEMPERATURE).softmax(-1)
        for depth in (1, 2, 3):
            embeddings = self.embeddings[text.tokens[:, depth:]]
            rope = self.rope(embeddings, torch.arange(embeddings.shape[1])[None])
            normed, states = self(embeddings, states[:, :-1], rope)
            logits = normed[0, text.reply_start - depth :] @ self.matrix.T
            total += functional.cross_entropy(logits / TEMPERATURE, wanted) / depth
        return total


class Mtp(Head):
    def __init__(self, hf_model, ids):
        super().__init__(hf_model, ids)
        model = hf_model.model
        self.block = copy.deepcopy(model.layers[-1])
        self.enorm, self.hnorm, self.norm = (copy.deepcopy(model.norm) for _ in range(3))
        self.eh_proj = nn.Linear(2 * model.config.hidden_size, model.config.hidden_size, bias=False)
        nn.init.ones_(self.enorm.weight)
        nn.init.ones_(self.hnorm.weight)

    def project(self, text):
        return text.final

    def forward(self, embeddings, states, rope):
        joined = self.eh_proj(torch.cat([self.enorm(embeddings), self.hnorm(states)], -1))
        normed = self.norm(self.block(joined, position_embeddings=rope))
        return normed, normed

    def save(self, source, folder):
        """The whole model, with the head in DeepSeek-V3's layout."""
        tensors = self.state_dict()
        shutil.copytree(source, folder, dirs_exist_ok=True)
        config = json.loads((folder / "config.json").read_text())
        root = f"model.layers.{config['num_hidden_layers']}."
        names = {name: name.removeprefix("block.") for name in tensors} | {
            "norm.weight": "shared_head.norm.weight"
        }
        save_file(
            {root + names[name]: tensor for name, tensor in tensors.items()}, folder / "model-mtp.safetensors"
        )
        (folder / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 1}, indent=2))
        if (path := folder / "model.safetensors.index.json").exists():
            index = json.loads(path.read_text())
            index["weight_map"] |= {root + name: "model-mtp.safetensors" for name in names.values()}
            path.write_text(json.dumps(index, indent=2))


class Eagle3(Head):
    def __init__(self, hf_model, ids):
        super().__init__(hf_model, ids)
        model, hidden_size = hf_model.model, hf_model.config.hidden_size
        self.block, self.norm = copy.deepcopy(model.layers[-1]), copy.deepcopy(model.norm)
        self.block.hidden_norm = copy.deepcopy(self.block.input_layernorm)
        self.fc = nn.Linear(3 * hidden_size, hidden_size, bias=False)
        for name in ("q_proj", "k_proj", "v_proj"):
            old = getattr(self.block.self_attn, name)
            setattr(
                self.block.self_attn, name, nn.Linear(2 * hidden_size, old.out_features, old.bias is not None)
            )

    def project(self, text):
        return self.fc(text.aux_states)

    def forward(self, embeddings, states, rope):
        block = self.block
        joined = torch.cat([block.input_layernorm(embeddings), block.hidden_norm(states)], -1)
        states = states + block.self_attn(joined, position_embeddings=rope, attention_mask=None)[0]
        states = states + block.mlp(block.post_attention_layernorm(states))
        return self.norm(states), states

    def save(self, source, folder):
        tensors, config, matrix, ids = self.state_dict(), self.config, self.matrix, self.ids
        folder.mkdir(parents=True, exist_ok=True)
        tensors = {name.replace("block.", "layers.0."): tensor for name, tensor in tensors.items()}
        tensors |= {"lm_head.weight": matrix, "d2t": ids - torch.arange(len(ids))}
        save_file(tensors, folder / "model.safetensors")
        document = {
            "speculators_model_type": "eagle3",
            "draft_vocab_size": len(ids),
            "norm_before_residual": False,
            "eagle_aux_hidden_state_layer_ids": aux_layers(config),
            "transformer_layer_config": config.to_dict() | {"num_hidden_layers": 1},
        }
        (folder / "config.json").write_text(json.dumps(document, indent=2))
