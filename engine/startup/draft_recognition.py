"""Tells what kind of drafter a checkpoint is, from its config and its tensors' names."""

from __future__ import annotations

import logging
import re
from dataclasses import replace

from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.config import LOOKUP_ONLY, SpeculativeConfig, StartupError
from thinkgate.engine.models.heads.dflash_config import DFlashSettings, is_block_drafter
from thinkgate.engine.spec_decode.methods import AUTO, BLOCK_METHODS, OWN_LENGTH

logger = logging.getLogger(__name__)
_EAGLE3_TENSOR = re.compile(r"(model\.)?(midlayer|layers\.0)\.hidden_norm\.weight")
_MTP_TENSOR = re.compile(r"(^|\.)(mtp|mtp_layers|eh_proj)\.")


def resolve(
    speculative: SpeculativeConfig, target: Checkpoint, download_dir: str | None
) -> SpeculativeConfig:
    """With the method and the draft length that the operator left open."""
    if not speculative.model:
        return speculative
    checkpoint = Checkpoint.find(
        speculative.model, speculative.revision, weights=False, download_dir=download_dir
    )
    method, length = speculative.method, speculative.num_speculative_tokens
    if method in BLOCK_METHODS or is_block_drafter(checkpoint.document("config.json")):
        return _for_blocks(speculative, DFlashSettings.read(checkpoint))
    return replace(
        speculative,
        method=_recognise(checkpoint, target) if method == AUTO else method,
        num_speculative_tokens=SpeculativeConfig.num_speculative_tokens if length == OWN_LENGTH else length,
    )


def point_out_mtp(speculative: SpeculativeConfig | None, target: Checkpoint) -> None:
    """It is not used unasked, since it takes memory that the KV cache may need."""
    if speculative == LOOKUP_ONLY and not target.has_dspark and any(map(_MTP_TENSOR.search, target.tensors)):
        logger.warning("%s has an MTP head, which is not in use; --draft mtp drafts with it.", target.name)


def _for_blocks(speculative: SpeculativeConfig, settings: DFlashSettings) -> SpeculativeConfig:
    method, trained = "dspark" if settings.dspark else "dflash", settings.block.num_drafts
    if speculative.method not in (AUTO, *BLOCK_METHODS):
        raise StartupError(
            f"{speculative.model!r} is a {settings.name} drafter, which the method {speculative.method!r} cannot "
            f"run; use {method!r}, or leave the method out."
        )
    length = (
        trained if speculative.num_speculative_tokens == OWN_LENGTH else speculative.num_speculative_tokens
    )
    if length > trained:
        logger.warning(
            "%s was trained for %d drafts, so it makes no more than that.", speculative.model, trained
        )
    return replace(speculative, method=method, num_speculative_tokens=min(length, trained))


def _recognise(checkpoint: Checkpoint, target: Checkpoint) -> str:
    document = checkpoint.document("config.json")
    if (kind := document.get("speculators_model_type")) not in (None, "eagle3"):
        raise StartupError(
            f"{checkpoint.name!r} is a drafter of the type {kind!r}, which is not supported; use a draft model, "
            "or an EAGLE-3, DFlash, DFlash 2 or DSpark checkpoint."
        )
    names = checkpoint.tensors
    if kind or "eagle3" in str(document.get("architectures")).lower():
        return "eagle3"
    # EAGLE's own heads call themselves LlamaForCausalLM.
    if "draft_vocab_size" in document or any(map(_EAGLE3_TENSOR.fullmatch, names)):
        return "eagle3"
    # A whole model that has an MTP head is a draft model, unless it is the target.
    whole = any("layers.0." in name and not _MTP_TENSOR.search(name) for name in names)
    is_target = checkpoint.folder.resolve() == target.folder.resolve()
    return "mtp" if any(map(_MTP_TENSOR.search, names)) and (is_target or not whole) else "draft_model"
