# A --config file as release 0.1.0 read it.
served-model-name: [acme/tiny, tiny-2]
host: 0.0.0.0
port: 8001
max_model_len: 8K
max-num-seqs: 64
gpu-memory-utilization: 0.85
kv-cache-memory-bytes: 2G
enable-prefix-caching: false
async-scheduling: true
enable-auto-tool-choice: true
trust-remote-code: true
disable-log-stats: false
kv-cache-dtype: auto
pipeline-parallel-size: 1
reasoning-parser: deepseek_r1
reasoning-field: both
tool-call-parser: hermes
answer-reserve: 64
show-schema: true
max-redraws: 2
speculative-config:
  method: ngram
  num_speculative_tokens: 3
  draft_sample_method: probabilistic
structured-outputs-config.backend: xgrammar
default-chat-template-kwargs: {enable_thinking: false}
override-generation-config: {temperature: 0.6, top_k: 20}
api-key: sesame
allowed-origins: https://app.example
max-n: 4
client-timeout: 30
