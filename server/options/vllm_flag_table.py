"""The flags of `vllm serve` (0.35, and older ones that model cards still show) that thinkgate does not act on."""

from __future__ import annotations

from dataclasses import dataclass

# These tune something that thinkgate lacks, or ask for what it always does. A short form follows a bar.
IGNORED_SWITCHES = """
    aggregate-engine-logging allow-deprecated-quantization calculate-kv-scales checkpoint-prepare-on-startup
    cohere-is-reasoning-model cudagraph-metrics data-parallel-external-lb|-dpe data-parallel-hybrid-lb|-dph
    data-parallel-multi-port-external-lb|-dpm dcp-q-replicate disable-async-output-proc disable-cascade-attn
    disable-chunked-mm-input disable-custom-all-reduce disable-fastapi-docs disable-frontend-multiprocessing
    disable-hybrid-kv-cache-manager disable-log-stats disable-mm-preprocessor-cache
    disable-nccl-for-dp-synchronization enable-auto-tool-choice enable-batch-sharded-sampling
    enable-chunked-prefill enable-cumem-allocator enable-dbo enable-elastic-ep enable-ep-weight-filter
    enable-eplb enable-expert-parallel|-ep enable-extensible-kv-cache enable-fault-tolerance
    enable-flash-late-interaction enable-flashinfer-autotune enable-hc-sp enable-layerwise-nvtx-tracing
    enable-log-deltas enable-log-outputs enable-log-requests enable-logging-iteration-details
    enable-lora-embedding-modules enable-mamba-cache-stochastic-rounding
    enable-mamba-shared-prefix-checkpoint enable-mfu-metrics enable-mixed-moe-lora-format enable-mm-embeds
    enable-moe-shared-loras enable-nccl-comm-suspend enable-offline-docs enable-per-request-metrics
    enable-reasoning enable-request-id-headers enable-server-load-tracking
    enable-shm-tensor-arena enable-sleep-mode enable-ssl-refresh enable-tokenizer-info-endpoint
    enable-tower-connector-lora fail-on-environ-validation fully-sharded-loras interleave-mm-strings
    jit-monitor-verbose kv-cache-metrics kv-sharing-fast-prefill log-error-stack
    long-prefill-token-threshold-adaptive mm-device-do-normalize monokernel numa-bind ray-workers-use-nsight
    scheduler-reserve-full-isl shuffle-safetensors-files skip-mm-profiling sleep-mode-offload-cudagraph
    specialize-active-lora swa-bounded-replay trust-remote-code trust-request-chat-template
    trust-request-mm-kwargs use-fp64-gumbel use-replayssm use-tqdm-on-load use-v2-block-manager
"""
IGNORED_WITH_A_VALUE = """
    additional-config all2all-backend anthropic-disabled-thinking-effort
    api-server-count|-asc async-scheduling-depth attention-backend attention-config|-ac
    cache-aware-admission-threshold cache-aware-admission-window chat-template-content-format code-revision
    cohere-format compilation-config|-cc config-format cp-kv-cache-interleave-size
    cpu-distributed-timeout-seconds cpu-offload-gb custom-histogram-buckets data-parallel-address|-dpa
    data-parallel-backend|-dpb data-parallel-coordinator-startup-timeout-seconds data-parallel-rank|-dpn
    data-parallel-rpc-port|-dpp data-parallel-size-local|-dpl data-parallel-size|-dp
    data-parallel-start-rank|-dpr data-parallel-supervisor-port dbo-decode-token-threshold
    dbo-prefill-token-threshold dbo-schedule dcp-comm-backend dcp-kv-cache-interleave-size
    decode-context-parallel-size|-dcp disable-access-log-for-endpoints distributed-executor-backend
    distributed-timeout-seconds dp-supervisor-probe-failure-threshold dp-supervisor-probe-interval-s
    dp-supervisor-probe-timeout-s dp-sync-interval ec-events-config ec-manager-config ec-transfer-config
    elastic-ep-max-dp-size encoder-cache-size engram-config eplb-config expert-placement-strategy
    fault-tolerance-config fingerprint-mode fingerprint-value gdn-prefill-backend guided-decoding-backend
    headless-client-handshake-address ir-op-priority jit-monitor-mode kda-decode-backend kda-prefill-backend
    kernel-config kv-cache-metrics-sample kv-events-config kv-offloading-backend
    kv-offloading-size kv-transfer-config linear-backend logging-config
    long-prefill-token-threshold lora-dtype lora-split-k-reduction mamba-backend mamba-block-size
    mamba-cache-dtype mamba-cache-mode mamba-cache-philox-rounds mamba-prefill-backend mamba-ssm-cache-dtype
    mamba-ssu-algorithm master-addr master-port max-async-kv-loads-per-step max-cpu-loras
    max-cudagraph-capture-size max-expert-lora-rank max-log-len max-long-partial-prefills max-lora-cls-labels
    max-lora-rank max-loras max-num-active-seqs max-num-inflight-kv-loads max-num-partial-prefills
    max-num-queued-tokens max-num-scheduled-tokens max-parallel-loading-workers
    max-seq-len-to-capture max-tokenize-tokens media-io-kwargs mm-encoder-attn-backend mm-encoder-attn-dtype
    mm-encoder-fp8-scale-path mm-encoder-fp8-scale-save-margin mm-encoder-fp8-scale-save-path
    mm-encoder-tp-mode mm-hasher-algorithm mm-ipc-gpu-memory-gb mm-processor-cache-gb mm-processor-cache-type
    mm-processor-device mm-shm-cache-buffer-name mm-shm-cache-max-object-size-mb
    mm-tensor-ipc mm-tensor-refs-config model-loader-extra-config moe-backend num-gpu-blocks-override
    num-scheduler-steps offload-backend offload-group-size offload-num-in-group offload-prefetch-step
    optimization-level|-O otlp-traces-endpoint per-request-spec-decode-metrics performance-mode
    pipeline-parallel-size|-pp pooler-config pp-microbatch-min-tokens preemption-mode
    prefill-context-parallel-size|-pcp prefill-schedule-interval prefix-cache-retention-interval
    prefix-caching-hash-algo prefix-match-unit profiler-config pt-load-map-location reasoning-parser-plugin
    renderer-num-workers replayssm-buffer-len safetensors-load-strategy safetensors-prefetch-block-size
    safetensors-prefetch-num-threads scheduler-cls show-hidden-metrics-for-version sleep-mode-backend
    sparse-indexer-topk-backend sse-keep-alive-interval stream-interval swap-space tool-parser-plugin
    tool-strict-level ubatch-size video-pruning-method video-pruning-rate watchdog-config watermark
    weight-transfer-config
"""
IGNORED_WITH_A_LIST = """
    collect-detailed-traces cpu-offload-params cuda-graph-sizes
    cudagraph-capture-sizes ignore-patterns kv-cache-dtype-skip-layers lora-target-modules numa-bind-cpus
    numa-bind-nodes offload-params sleep-preserve-parameter-names
"""

ALWAYS_ON = (
    "--enable-auto-tool-choice",
    "--enable-chunked-prefill",
    "--enable-reasoning",
    "--enable-request-id-headers",
)
"""Switches whose `--no-` form is the one that has no effect."""

NOTES = {
    "--max-num-queued-tokens": "--max-num-queued-reqs bounds the queue",
    "--trust-remote-code": "a checkpoint's code is never run",
    "--data-parallel-size": "this is one replica; more run on Ray Serve",
    "--pipeline-parallel-size": "--tensor-parallel-size divides a model",
    "--reasoning-parser-plugin": "a parser that is not built in is replaced by the chat template's format",
    "--tool-parser-plugin": "a parser that is not built in is replaced by the chat template's format",
    "--config-format": "config.json is read",
    "--load-format": "the Hugging Face safetensors are read",
    "--tokenizer-mode": "the Hugging Face tokenizer is used",
}
"""What the warning adds, where an operator might expect an effect."""


@dataclass(frozen=True)
class Refusal:
    flags: str
    advice: str
    harmless: str = ""
    """The values that change nothing here, and are ignored."""
    nargs: int | str = "?"


_LORA = "merge the adapter into the weights, and serve those"
_PROXY = "do this in a reverse proxy"
_TEXT_ONLY = "only text generation is served; leave it out"
_NO_PLUGINS = "plug-ins are not run; leave it out"
_ABSENT = "thinkgate has no such feature; leave it out"
_ONE_MACHINE = "a replica runs on one machine; run several on Ray Serve"

# Without these, the replies, or who can reach them, would not be what the command asks for.
REFUSED = (
    Refusal(
        "load-format",
        "weights are read from safetensors; convert them",
        "auto safetensors hf mistral fastsafetensors instanttensor runai_streamer",
    ),
    Refusal("tokenizer-mode", "the checkpoint's own tokenizer is used; leave it out", "auto hf slow mistral"),
    Refusal("tokenizer tokenizer-revision", "put the tokenizer's files in the model's folder"),
    Refusal("hf-config-path", "change the config with --hf-overrides"),
    Refusal("hf-token", "set HF_TOKEN"),
    Refusal("device-ids", "set CUDA_VISIBLE_DEVICES"),
    Refusal("quantization-config", "use --quantization int8 or int4, or a quantized checkpoint"),
    Refusal("disable-sliding-window", "set sliding_window with --hf-overrides", nargs=0),
    Refusal("enable-lora", _LORA, nargs=0),
    Refusal("lora-modules default-mm-loras", _LORA, nargs="*"),
    Refusal("runner task convert", _TEXT_ONLY, "auto generate none"),
    Refusal("mm-encoder-only enable-prompt-embeds", _TEXT_ONLY, nargs=0),
    Refusal(
        "skip-tokenizer-init tokens-only", "leave it out, and send token ids to /v1/completions", nargs=0
    ),
    Refusal("logprobs-mode", "logprobs are the model's raw ones; leave it out", "raw_logprobs"),
    Refusal("return-tokens-as-token-ids", "send return_token_ids in requests", nargs=0),
    Refusal("enable-force-include-usage", "send stream_options.include_usage in requests", nargs=0),
    Refusal("exclude-tools-when-tool-choice-none", "leave the tools out of such requests", nargs=0),
    Refusal("reasoning-effort-map", "send reasoning_effort or thinking_token_budget in requests"),
    Refusal(
        "masked-token-ids logits-processors", "send logit_bias or structured_outputs in requests", nargs="*"
    ),
    Refusal("response-role", "replies are the assistant's; leave it out", "assistant"),
    Refusal("scheduling-policy", "requests are served in order of arrival; leave it out", "fcfs"),
    Refusal("io-processor-plugin model-class-overrides worker-extension-cls tool-server", _NO_PLUGINS),
    Refusal("worker-cls", _NO_PLUGINS, "auto"),
    Refusal("watermark-config diffusion-config|-dc aux-output-config grpc-port", _ABSENT),
    Refusal(
        "enable-return-routed-experts return-sampling-mask enable-trace-replay enable-scale-out grpc",
        _ABSENT,
        nargs=0,
    ),
    Refusal("ssl-keyfile ssl-certfile ssl-ca-certs ssl-ciphers ssl-cert-reqs", "end TLS in a reverse proxy"),
    Refusal("middleware root-path", _PROXY),
    Refusal("allowed-methods allowed-headers", _PROXY, '["*"]'),
    Refusal("allow-credentials", _PROXY, nargs=0),
    Refusal("uds", "listen on --host and --port"),
    Refusal("nnodes|-n", _ONE_MACHINE, "1"),
    Refusal("node-rank|-r", _ONE_MACHINE, "0"),
    Refusal("headless", _ONE_MACHINE, nargs=0),
)
