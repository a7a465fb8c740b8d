# What release 0.1.0 (commit 6b8abfa) offered, recorded from a server of that commit. Nothing here may change.
flags:
  thinkgate:
    -h: {}
    --help: {}
    --version: {}
  serve:
    -h: {}
    --help: {}
    --model: {}
    --config: {}
    --revision: {}
    --served-model-name: {}
    --chat-template: {}
    --default-chat-template-kwargs: {}
    --generation-config: {default: auto}
    --seed: {}
    --override-generation-config: {}
    --reasoning-parser: {}
    --reasoning-config: {}
    --reasoning-field:
      default: reasoning
      choices: [reasoning, reasoning_content, both]
    --answer-reserve: {}
    --tool-call-parser: {}
    --structured-outputs-config: {}
    --show-schema: {default: false}
    --no-show-schema: {default: false}
    --stop-loops: {default: false}
    --no-stop-loops: {default: false}
    --max-redraws: {default: 4}
    --speculative-config: {}
    -sc: {}
    --draft: {}
    --spec-model: {}
    --spec-method: {}
    --spec-tokens: {}
    --device: {default: auto}
    --dtype:
      default: auto
      choices: [auto, float32, bfloat16, float16]
    --model-impl:
      default: auto
      choices: [auto, thinkgate, transformers]
    --max-model-len: {}
    --max-num-seqs: {default: 256}
    --max-num-batched-tokens: {default: 2048}
    --gpu-memory-utilization: {default: 0.9}
    --kv-cache-memory-bytes: {}
    --block-size:
      default: 16
      choices: [8, 16, 32, 64, 128]
    --enable-prefix-caching: {default: true}
    --no-enable-prefix-caching: {default: true}
    --enforce-eager: {default: false}
    --no-enforce-eager: {default: false}
    --async-scheduling: {default: true}
    --no-async-scheduling: {default: true}
    --tensor-parallel-size: {default: 1}
    -tp: {default: 1}
    --host: {default: 127.0.0.1}
    --port: {default: 8000}
    --api-key: {}
    --allowed-origins: {}
    --max-body-bytes: {default: 16777216}
    --max-json-depth: {default: 256}
    --max-n: {default: 16}
    --max-logprobs: {default: 20}
    --max-queued-requests: {default: 1024}
    --max-stream-backlog: {default: 16384}
    --client-timeout: {default: 60.0}
    --grammar-compile-timeout: {default: 10.0}
    --grammar-cache-bytes: {default: 268435456}
    --stall-timeout: {default: 120.0}
    --max-restarts: {default: 5}
    --shutdown-timeout: {default: 30.0}
    --log-level:
      default: info
      choices: [debug, info, warning, error, critical]
    --uvicorn-log-level:
      default: info
      choices: [debug, info, warning, error, critical]
    --disable-log-requests: {}
    --no-disable-log-requests: {}
    --disable-uvicorn-access-log: {}
    --no-disable-uvicorn-access-log: {}
    --enable-auto-tool-choice: {default: false}
    --enable-chunked-prefill: {default: false}
    --enable-prompt-tokens-details: {default: false}
    --disable-log-stats: {}
    --no-disable-log-stats: {}
    --trust-remote-code: {}
    --no-trust-remote-code: {}
    --kv-cache-dtype:
      choices: [auto]
    --load-format:
      choices: [auto, safetensors]
    --tokenizer-mode:
      choices: [auto]
    --pipeline-parallel-size:
      choices: ['1']
    -pp:
      choices: ['1']
    --data-parallel-size:
      choices: ['1']
    -dp:
      choices: ['1']
  check:
    -h: {}
    --help: {}
    --model: {}
    --tokenizer: {}
    --json: {default: false}
  bench:
    -h: {}
    --help: {}
    --model: {}
    --api-key: {}
    --concurrency:
      default: [1, 8, 32]
    --rounds: {default: 3}
    --prompt: {}
    --prompts: {}
    --context-words: {default: 50}
    --schema: {}
    --no-schema: {default: false}
    --max-tokens: {default: 1024}
    --temperature: {default: 0.6}
    --extra-body: {default: '{}'}
    --timeout: {default: 600}
    --label: {}
    --output: {}
    --json: {default: false}
    --compare: {}
    --plot: {}
json_keys:
  --speculative-config: [method, model, revision, num_speculative_tokens, adaptive, mask_drafts, forced_tokens,
    prompt_lookup_min, prompt_lookup_max, quantization, draft_sample_method, draft_tensor_parallel_size, enforce_eager,
    max_model_len, num_speculative_tokens_per_batch_size, rejection_sample_method]
  --structured-outputs-config: [backend, reasoning_parser, disable_any_whitespace]
  --reasoning-config: [reasoning_start_str, reasoning_end_str]
  --override-generation-config: [temperature, top_k, top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty,
    max_new_tokens]
parsers:
  --reasoning-parser: [openai_gptoss, gemma4, mistral, deepseek_v32, deepseek_v4, deepseek_v41, deepseek_v3, deepseek_r1,
    kimi_k2, glm47, glm45, olmo3, qwen3, think]
  --tool-call-parser: [openai, harmony, openai_gptoss, gemma4, mistral, deepseek_v32, deepseek_v41, deepseek_v4,
    deepseek_v31, deepseek_v3, deepseek_r1, kimi_k2, glm47, glm45, olmo3, qwen3_xml, qwen3_coder, hermes, qwen3,
    llama3_json, llama4_json, described]
exchanges:
- method: POST
  path: /v1/chat/completions
  body:
    messages:
    - {role: user, content: Count.}
    temperature: 0
    model: tiny
    seed: 1
    top_p: 0.9
    top_k: 5
    min_p: 0.01
    repetition_penalty: 1.01
    presence_penalty: 0.1
    frequency_penalty: 0.1
    logit_bias: {'5': -1}
    min_tokens: 1
    stop: [Four]
    stop_token_ids: [5]
    include_stop_str_in_output: true
    ignore_eos: false
    skip_special_tokens: true
    thinking_token_budget: 300
    include_reasoning: true
    cache_salt: s
    n: 1
    return_token_ids: true
    return_token_details: true
    logprobs: true
    top_logprobs: 1
    max_tokens: 90
    add_generation_prompt: true
    continue_final_message: false
    chat_template_kwargs: {a: 1}
    reasoning_effort: high
  status: 200
  reply: ['.choices[].finish_reason: str', '.choices[].index: int', '.choices[].logprobs.content[].bytes[]: int',
    '.choices[].logprobs.content[].logprob: float', '.choices[].logprobs.content[].token: str', '.choices[].logprobs.content[].top_logprobs[].bytes[]:
      int', '.choices[].logprobs.content[].top_logprobs[].logprob: float', '.choices[].logprobs.content[].top_logprobs[].token:
      str', '.choices[].logprobs.refusal', '.choices[].message.content: str', '.choices[].message.reasoning: str',
    '.choices[].message.refusal', '.choices[].message.role: str', '.choices[].prompt_token_ids[]: int', '.choices[].reasoning_cut:
      bool', '.choices[].speculation.accepted: int', '.choices[].speculation.drafted: int', '.choices[].token_details[].id:
      int', '.choices[].token_details[].origin: str', '.choices[].token_details[].phase: str', '.choices[].token_details[].text:
      str', '.choices[].token_ids[]: int', '.created: int', '.id: str', '.model: str', '.object: str', '.usage.completion_tokens:
      int', '.usage.completion_tokens_details.reasoning_tokens: int', '.usage.prompt_tokens: int', '.usage.prompt_tokens_details.cached_tokens:
      int', '.usage.total_tokens: int']
- method: POST
  path: /v1/chat/completions
  body:
    messages:
    - {role: user, content: Count.}
    temperature: 0
    model: tiny
    seed: 1
    top_p: 0.9
    top_k: 5
    min_p: 0.01
    repetition_penalty: 1.01
    presence_penalty: 0.1
    frequency_penalty: 0.1
    logit_bias: {'5': -1}
    min_tokens: 1
    stop: [Four]
    stop_token_ids: [5]
    include_stop_str_in_output: true
    ignore_eos: false
    skip_special_tokens: true
    thinking_token_budget: 300
    include_reasoning: true
    cache_salt: s
    n: 1
    return_token_ids: true
    return_token_details: true
    logprobs: true
    top_logprobs: 1
    max_tokens: 90
    add_generation_prompt: true
    continue_final_message: false
    chat_template_kwargs: {a: 1}
    reasoning_effort: high
    stream: true
    stream_options: {include_usage: true}
  status: 200
  reply: ['[].choices[].delta.content: str', '[].choices[].delta.reasoning: str', '[].choices[].delta.role: str',
    '[].choices[].finish_reason: str', '[].choices[].index: int', '[].choices[].logprobs.content[].bytes[]: int',
    '[].choices[].logprobs.content[].logprob: float', '[].choices[].logprobs.content[].token: str', '[].choices[].logprobs.content[].top_logprobs[].bytes[]:
      int', '[].choices[].logprobs.content[].top_logprobs[].logprob: float', '[].choices[].logprobs.content[].top_logprobs[].token:
      str', '[].choices[].logprobs.refusal', '[].choices[].prompt_token_ids[]: int', '[].choices[].reasoning_cut:
      bool', '[].choices[].speculation.accepted: int', '[].choices[].speculation.drafted: int', '[].choices[].token_details[].id:
      int', '[].choices[].token_details[].origin: str', '[].choices[].token_details[].phase: str', '[].choices[].token_details[].text:
      str', '[].choices[].token_ids[]: int', '[].created: int', '[].id: str', '[].model: str', '[].object: str',
    '[].usage.completion_tokens: int', '[].usage.completion_tokens_details.reasoning_tokens: int', '[].usage.prompt_tokens:
      int', '[].usage.prompt_tokens_details.cached_tokens: int', '[].usage.total_tokens: int']
- method: POST
  path: /v1/chat/completions
  body:
    messages:
    - {role: user, content: 'Oslo?'}
    temperature: 0
    tools:
    - type: function
      function:
        name: weather
        parameters:
          type: object
          properties:
            city: {type: string}
          required: [city]
    tool_choice: required
    parallel_tool_calls: false
    max_completion_tokens: 300
  status: 200
  reply: ['.choices[].finish_reason: str', '.choices[].index: int', '.choices[].logprobs', '.choices[].message.content',
    '.choices[].message.reasoning: str', '.choices[].message.refusal', '.choices[].message.role: str', '.choices[].message.tool_calls[]<function>.function.arguments:
      str', '.choices[].message.tool_calls[]<function>.function.name: str', '.choices[].message.tool_calls[]<function>.id:
      str', '.choices[].message.tool_calls[]<function>.type: str', '.choices[].reasoning_cut: bool', '.created:
      int', '.id: str', '.model: str', '.object: str', '.usage.completion_tokens: int', '.usage.completion_tokens_details.reasoning_tokens:
      int', '.usage.prompt_tokens: int', '.usage.prompt_tokens_details.cached_tokens: int', '.usage.total_tokens:
      int']
- method: POST
  path: /v1/chat/completions
  body:
    messages:
    - {role: user, content: 'Oslo?'}
    temperature: 0
    tools:
    - type: function
      function:
        name: weather
        parameters:
          type: object
          properties:
            city: {type: string}
          required: [city]
    tool_choice: required
    parallel_tool_calls: false
    max_completion_tokens: 300
    stream: true
    stream_options: {include_usage: true}
  status: 200
  reply: ['[].choices[].delta.content: str', '[].choices[].delta.reasoning: str', '[].choices[].delta.role: str',
    '[].choices[].delta.tool_calls[]<function>.function.arguments: str', '[].choices[].delta.tool_calls[]<function>.function.name:
      str', '[].choices[].delta.tool_calls[]<function>.id: str', '[].choices[].delta.tool_calls[]<function>.index:
      int', '[].choices[].delta.tool_calls[]<function>.type: str', '[].choices[].finish_reason: str', '[].choices[].index:
      int', '[].choices[].logprobs', '[].choices[].reasoning_cut: bool', '[].created: int', '[].id: str', '[].model:
      str', '[].object: str', '[].usage.completion_tokens: int', '[].usage.completion_tokens_details.reasoning_tokens:
      int', '[].usage.prompt_tokens: int', '[].usage.prompt_tokens_details.cached_tokens: int', '[].usage.total_tokens:
      int']
- method: POST
  path: /v1/completions
  body:
    prompt: '<|im_start|>assistant

      '
    model: tiny
    seed: 1
    temperature: 0
    top_p: 0.9
    top_k: 5
    min_p: 0.01
    repetition_penalty: 1.01
    presence_penalty: 0.1
    frequency_penalty: 0.1
    logit_bias: {'5': -1}
    min_tokens: 1
    stop: [Four]
    stop_token_ids: [5]
    include_stop_str_in_output: true
    ignore_eos: false
    skip_special_tokens: true
    thinking_token_budget: 300
    include_reasoning: true
    cache_salt: s
    n: 1
    return_token_ids: true
    return_token_details: true
    logprobs: 1
    max_tokens: 90
    add_special_tokens: false
    best_of: 1
  status: 200
  reply: ['.choices[].finish_reason: str', '.choices[].index: int', '.choices[].logprobs.text_offset[]: int', '.choices[].logprobs.token_logprobs[]:
      float', '.choices[].logprobs.tokens[]: str', '.choices[].logprobs.top_logprobs[].


      : float', '.choices[].logprobs.top_logprobs[]. : float', '.choices[].logprobs.top_logprobs[]. t: float', '.choices[].logprobs.top_logprobs[].,:
      float', '.choices[].logprobs.top_logprobs[]..: float', '.choices[].logprobs.top_logprobs[].</think>: float',
    '.choices[].logprobs.top_logprobs[].<think>: float', '.choices[].logprobs.top_logprobs[].F: float', '.choices[].logprobs.top_logprobs[].O:
      float', '.choices[].logprobs.top_logprobs[].S: float', '.choices[].logprobs.top_logprobs[].a: float', '.choices[].logprobs.top_logprobs[].e:
      float', '.choices[].logprobs.top_logprobs[].n: float', '.choices[].logprobs.top_logprobs[].o: float', '.choices[].logprobs.top_logprobs[].r:
      float', '.choices[].logprobs.top_logprobs[].th: float', '.choices[].logprobs.top_logprobs[].u: float', '.choices[].logprobs.top_logprobs[].w:
      float', '.choices[].logprobs.top_logprobs[].y: float', ".choices[].logprobs.top_logprobs[].\uFFFD: float",
    '.choices[].prompt_token_ids[]: int', '.choices[].reasoning: str', '.choices[].reasoning_cut: bool', '.choices[].speculation.accepted:
      int', '.choices[].speculation.drafted: int', '.choices[].text: str', '.choices[].token_details[].id: int',
    '.choices[].token_details[].origin: str', '.choices[].token_details[].phase: str', '.choices[].token_details[].text:
      str', '.choices[].token_ids[]: int', '.created: int', '.id: str', '.model: str', '.object: str', '.usage.completion_tokens:
      int', '.usage.completion_tokens_details.reasoning_tokens: int', '.usage.prompt_tokens: int', '.usage.prompt_tokens_details.cached_tokens:
      int', '.usage.total_tokens: int']
- method: POST
  path: /v1/completions
  body:
    prompt: '<|im_start|>assistant

      '
    model: tiny
    seed: 1
    temperature: 0
    top_p: 0.9
    top_k: 5
    min_p: 0.01
    repetition_penalty: 1.01
    presence_penalty: 0.1
    frequency_penalty: 0.1
    logit_bias: {'5': -1}
    min_tokens: 1
    stop: [Four]
    stop_token_ids: [5]
    include_stop_str_in_output: true
    ignore_eos: false
    skip_special_tokens: true
    thinking_token_budget: 300
    include_reasoning: true
    cache_salt: s
    n: 1
    return_token_ids: true
    return_token_details: true
    logprobs: 1
    max_tokens: 90
    add_special_tokens: false
    best_of: 1
    stream: true
    stream_options: {include_usage: true}
  status: 200
  reply: ['[].choices[].finish_reason: str', '[].choices[].index: int', '[].choices[].logprobs.text_offset[]: int',
    '[].choices[].logprobs.token_logprobs[]: float', '[].choices[].logprobs.tokens[]: str', '[].choices[].logprobs.top_logprobs[].


      : float', '[].choices[].logprobs.top_logprobs[]. : float', '[].choices[].logprobs.top_logprobs[]. t: float',
    '[].choices[].logprobs.top_logprobs[].,: float', '[].choices[].logprobs.top_logprobs[]..: float', '[].choices[].logprobs.top_logprobs[].</think>:
      float', '[].choices[].logprobs.top_logprobs[].<think>: float', '[].choices[].logprobs.top_logprobs[].F: float',
    '[].choices[].logprobs.top_logprobs[].O: float', '[].choices[].logprobs.top_logprobs[].S: float', '[].choices[].logprobs.top_logprobs[].a:
      float', '[].choices[].logprobs.top_logprobs[].e: float', '[].choices[].logprobs.top_logprobs[].n: float',
    '[].choices[].logprobs.top_logprobs[].o: float', '[].choices[].logprobs.top_logprobs[].r: float', '[].choices[].logprobs.top_logprobs[].th:
      float', '[].choices[].logprobs.top_logprobs[].u: float', '[].choices[].logprobs.top_logprobs[].w: float',
    '[].choices[].logprobs.top_logprobs[].y: float', "[].choices[].logprobs.top_logprobs[].\uFFFD: float", '[].choices[].prompt_token_ids[]:
      int', '[].choices[].reasoning: str', '[].choices[].reasoning_cut: bool', '[].choices[].speculation.accepted:
      int', '[].choices[].speculation.drafted: int', '[].choices[].text: str', '[].choices[].token_details[].id:
      int', '[].choices[].token_details[].origin: str', '[].choices[].token_details[].phase: str', '[].choices[].token_details[].text:
      str', '[].choices[].token_ids[]: int', '[].created: int', '[].id: str', '[].model: str', '[].object: str',
    '[].usage.completion_tokens: int', '[].usage.completion_tokens_details.reasoning_tokens: int', '[].usage.prompt_tokens:
      int', '[].usage.prompt_tokens_details.cached_tokens: int', '[].usage.total_tokens: int']
- method: POST
  path: /v1/responses
  body:
    input: Count.
    model: tiny
    seed: 1
    temperature: 0
    top_p: 0.9
    top_k: 5
    min_p: 0.01
    repetition_penalty: 1.01
    presence_penalty: 0.1
    frequency_penalty: 0.1
    logit_bias: {'5': -1}
    min_tokens: 1
    stop: [Four]
    stop_token_ids: [5]
    include_stop_str_in_output: true
    ignore_eos: false
    skip_special_tokens: true
    thinking_token_budget: 300
    include_reasoning: true
    cache_salt: s
    n: 1
    instructions: Hi
    max_output_tokens: 300
    reasoning: {effort: high}
    metadata: {a: b}
    top_logprobs: 1
    include: [message.output_text.logprobs]
    store: false
    truncation: disabled
  status: 200
  reply: ['.created_at: int', .error, '.id: str', .incomplete_details, '.instructions: str', '.max_output_tokens:
      int', '.metadata.a: str', '.model: str', '.object: str', '.output[]<message>.content[]<output_text>.annotations',
    '.output[]<message>.content[]<output_text>.logprobs[].bytes[]: int', '.output[]<message>.content[]<output_text>.logprobs[].logprob:
      float', '.output[]<message>.content[]<output_text>.logprobs[].token: str', '.output[]<message>.content[]<output_text>.logprobs[].top_logprobs[].bytes[]:
      int', '.output[]<message>.content[]<output_text>.logprobs[].top_logprobs[].logprob: float', '.output[]<message>.content[]<output_text>.logprobs[].top_logprobs[].token:
      str', '.output[]<message>.content[]<output_text>.text: str', '.output[]<message>.content[]<output_text>.type:
      str', '.output[]<message>.id: str', '.output[]<message>.role: str', '.output[]<message>.status: str', '.output[]<message>.type:
      str', '.output[]<reasoning>.content[]<reasoning_text>.text: str', '.output[]<reasoning>.content[]<reasoning_text>.type:
      str', '.output[]<reasoning>.id: str', '.output[]<reasoning>.status: str', '.output[]<reasoning>.summary[]<summary_text>.text:
      str', '.output[]<reasoning>.summary[]<summary_text>.type: str', '.output[]<reasoning>.type: str', '.parallel_tool_calls:
      bool', '.reasoning.effort: str', .reasoning.summary, '.reasoning_cut: bool', '.status: str', '.store: bool',
    '.temperature: float', '.text.format<text>.type: str', '.tool_choice: str', .tools, '.top_p: float', '.truncation:
      str', '.usage.input_tokens: int', '.usage.input_tokens_details.cache_write_tokens: int', '.usage.input_tokens_details.cached_tokens:
      int', '.usage.output_tokens: int', '.usage.output_tokens_details.reasoning_tokens: int', '.usage.total_tokens:
      int']
- method: POST
  path: /v1/responses
  body:
    input: Count.
    model: tiny
    seed: 1
    temperature: 0
    top_p: 0.9
    top_k: 5
    min_p: 0.01
    repetition_penalty: 1.01
    presence_penalty: 0.1
    frequency_penalty: 0.1
    logit_bias: {'5': -1}
    min_tokens: 1
    stop: [Four]
    stop_token_ids: [5]
    include_stop_str_in_output: true
    ignore_eos: false
    skip_special_tokens: true
    thinking_token_budget: 300
    include_reasoning: true
    cache_salt: s
    n: 1
    instructions: Hi
    max_output_tokens: 300
    reasoning: {effort: high}
    metadata: {a: b}
    top_logprobs: 1
    include: [message.output_text.logprobs]
    store: false
    truncation: disabled
    stream: true
    stream_options: {include_usage: true}
  status: 200
  reply: ['[]<response.completed>.response.created_at: int', '[]<response.completed>.response.error', '[]<response.completed>.response.id:
      str', '[]<response.completed>.response.incomplete_details', '[]<response.completed>.response.instructions:
      str', '[]<response.completed>.response.max_output_tokens: int', '[]<response.completed>.response.metadata.a:
      str', '[]<response.completed>.response.model: str', '[]<response.completed>.response.object: str', '[]<response.completed>.response.output[]<message>.content[]<output_text>.annotations',
    '[]<response.completed>.response.output[]<message>.content[]<output_text>.logprobs[].bytes[]: int', '[]<response.completed>.response.output[]<message>.content[]<output_text>.logprobs[].logprob:
      float', '[]<response.completed>.response.output[]<message>.content[]<output_text>.logprobs[].token: str',
    '[]<response.completed>.response.output[]<message>.content[]<output_text>.logprobs[].top_logprobs[].bytes[]:
      int', '[]<response.completed>.response.output[]<message>.content[]<output_text>.logprobs[].top_logprobs[].logprob:
      float', '[]<response.completed>.response.output[]<message>.content[]<output_text>.logprobs[].top_logprobs[].token:
      str', '[]<response.completed>.response.output[]<message>.content[]<output_text>.text: str', '[]<response.completed>.response.output[]<message>.content[]<output_text>.type:
      str', '[]<response.completed>.response.output[]<message>.id: str', '[]<response.completed>.response.output[]<message>.role:
      str', '[]<response.completed>.response.output[]<message>.status: str', '[]<response.completed>.response.output[]<message>.type:
      str', '[]<response.completed>.response.output[]<reasoning>.content[]<reasoning_text>.text: str', '[]<response.completed>.response.output[]<reasoning>.content[]<reasoning_text>.type:
      str', '[]<response.completed>.response.output[]<reasoning>.id: str', '[]<response.completed>.response.output[]<reasoning>.status:
      str', '[]<response.completed>.response.output[]<reasoning>.summary[]<summary_text>.text: str', '[]<response.completed>.response.output[]<reasoning>.summary[]<summary_text>.type:
      str', '[]<response.completed>.response.output[]<reasoning>.type: str', '[]<response.completed>.response.parallel_tool_calls:
      bool', '[]<response.completed>.response.reasoning.effort: str', '[]<response.completed>.response.reasoning.summary',
    '[]<response.completed>.response.reasoning_cut: bool', '[]<response.completed>.response.status: str', '[]<response.completed>.response.store:
      bool', '[]<response.completed>.response.temperature: float', '[]<response.completed>.response.text.format<text>.type:
      str', '[]<response.completed>.response.tool_choice: str', '[]<response.completed>.response.tools', '[]<response.completed>.response.top_p:
      float', '[]<response.completed>.response.truncation: str', '[]<response.completed>.response.usage.input_tokens:
      int', '[]<response.completed>.response.usage.input_tokens_details.cache_write_tokens: int', '[]<response.completed>.response.usage.input_tokens_details.cached_tokens:
      int', '[]<response.completed>.response.usage.output_tokens: int', '[]<response.completed>.response.usage.output_tokens_details.reasoning_tokens:
      int', '[]<response.completed>.response.usage.total_tokens: int', '[]<response.completed>.sequence_number:
      int', '[]<response.completed>.type: str', '[]<response.content_part.added>.content_index: int', '[]<response.content_part.added>.item_id:
      str', '[]<response.content_part.added>.output_index: int', '[]<response.content_part.added>.part<output_text>.annotations',
    '[]<response.content_part.added>.part<output_text>.logprobs', '[]<response.content_part.added>.part<output_text>.text:
      str', '[]<response.content_part.added>.part<output_text>.type: str', '[]<response.content_part.added>.part<reasoning_text>.text:
      str', '[]<response.content_part.added>.part<reasoning_text>.type: str', '[]<response.content_part.added>.sequence_number:
      int', '[]<response.content_part.added>.type: str', '[]<response.content_part.done>.content_index: int', '[]<response.content_part.done>.item_id:
      str', '[]<response.content_part.done>.output_index: int', '[]<response.content_part.done>.part<output_text>.annotations',
    '[]<response.content_part.done>.part<output_text>.logprobs[].bytes[]: int', '[]<response.content_part.done>.part<output_text>.logprobs[].logprob:
      float', '[]<response.content_part.done>.part<output_text>.logprobs[].token: str', '[]<response.content_part.done>.part<output_text>.logprobs[].top_logprobs[].bytes[]:
      int', '[]<response.content_part.done>.part<output_text>.logprobs[].top_logprobs[].logprob: float', '[]<response.content_part.done>.part<output_text>.logprobs[].top_logprobs[].token:
      str', '[]<response.content_part.done>.part<output_text>.text: str', '[]<response.content_part.done>.part<output_text>.type:
      str', '[]<response.content_part.done>.part<reasoning_text>.text: str', '[]<response.content_part.done>.part<reasoning_text>.type:
      str', '[]<response.content_part.done>.sequence_number: int', '[]<response.content_part.done>.type: str', '[]<response.created>.response.created_at:
      int', '[]<response.created>.response.error', '[]<response.created>.response.id: str', '[]<response.created>.response.incomplete_details',
    '[]<response.created>.response.instructions: str', '[]<response.created>.response.max_output_tokens: int', '[]<response.created>.response.metadata.a:
      str', '[]<response.created>.response.model: str', '[]<response.created>.response.object: str', '[]<response.created>.response.output',
    '[]<response.created>.response.parallel_tool_calls: bool', '[]<response.created>.response.reasoning.effort:
      str', '[]<response.created>.response.reasoning.summary', '[]<response.created>.response.status: str', '[]<response.created>.response.store:
      bool', '[]<response.created>.response.temperature: float', '[]<response.created>.response.text.format<text>.type:
      str', '[]<response.created>.response.tool_choice: str', '[]<response.created>.response.tools', '[]<response.created>.response.top_p:
      float', '[]<response.created>.response.truncation: str', '[]<response.created>.response.usage', '[]<response.created>.sequence_number:
      int', '[]<response.created>.type: str', '[]<response.in_progress>.response.created_at: int', '[]<response.in_progress>.response.error',
    '[]<response.in_progress>.response.id: str', '[]<response.in_progress>.response.incomplete_details', '[]<response.in_progress>.response.instructions:
      str', '[]<response.in_progress>.response.max_output_tokens: int', '[]<response.in_progress>.response.metadata.a:
      str', '[]<response.in_progress>.response.model: str', '[]<response.in_progress>.response.object: str', '[]<response.in_progress>.response.output',
    '[]<response.in_progress>.response.parallel_tool_calls: bool', '[]<response.in_progress>.response.reasoning.effort:
      str', '[]<response.in_progress>.response.reasoning.summary', '[]<response.in_progress>.response.status: str',
    '[]<response.in_progress>.response.store: bool', '[]<response.in_progress>.response.temperature: float', '[]<response.in_progress>.response.text.format<text>.type:
      str', '[]<response.in_progress>.response.tool_choice: str', '[]<response.in_progress>.response.tools', '[]<response.in_progress>.response.top_p:
      float', '[]<response.in_progress>.response.truncation: str', '[]<response.in_progress>.response.usage', '[]<response.in_progress>.sequence_number:
      int', '[]<response.in_progress>.type: str', '[]<response.output_item.added>.item<message>.content', '[]<response.output_item.added>.item<message>.id:
      str', '[]<response.output_item.added>.item<message>.role: str', '[]<response.output_item.added>.item<message>.status:
      str', '[]<response.output_item.added>.item<message>.type: str', '[]<response.output_item.added>.item<reasoning>.content',
    '[]<response.output_item.added>.item<reasoning>.id: str', '[]<response.output_item.added>.item<reasoning>.status:
      str', '[]<response.output_item.added>.item<reasoning>.summary', '[]<response.output_item.added>.item<reasoning>.type:
      str', '[]<response.output_item.added>.output_index: int', '[]<response.output_item.added>.sequence_number:
      int', '[]<response.output_item.added>.type: str', '[]<response.output_item.done>.item<message>.content[]<output_text>.annotations',
    '[]<response.output_item.done>.item<message>.content[]<output_text>.logprobs[].bytes[]: int', '[]<response.output_item.done>.item<message>.content[]<output_text>.logprobs[].logprob:
      float', '[]<response.output_item.done>.item<message>.content[]<output_text>.logprobs[].token: str', '[]<response.output_item.done>.item<message>.content[]<output_text>.logprobs[].top_logprobs[].bytes[]:
      int', '[]<response.output_item.done>.item<message>.content[]<output_text>.logprobs[].top_logprobs[].logprob:
      float', '[]<response.output_item.done>.item<message>.content[]<output_text>.logprobs[].top_logprobs[].token:
      str', '[]<response.output_item.done>.item<message>.content[]<output_text>.text: str', '[]<response.output_item.done>.item<message>.content[]<output_text>.type:
      str', '[]<response.output_item.done>.item<message>.id: str', '[]<response.output_item.done>.item<message>.role:
      str', '[]<response.output_item.done>.item<message>.status: str', '[]<response.output_item.done>.item<message>.type:
      str', '[]<response.output_item.done>.item<reasoning>.content[]<reasoning_text>.text: str', '[]<response.output_item.done>.item<reasoning>.content[]<reasoning_text>.type:
      str', '[]<response.output_item.done>.item<reasoning>.id: str', '[]<response.output_item.done>.item<reasoning>.status:
      str', '[]<response.output_item.done>.item<reasoning>.summary[]<summary_text>.text: str', '[]<response.output_item.done>.item<reasoning>.summary[]<summary_text>.type:
      str', '[]<response.output_item.done>.item<reasoning>.type: str', '[]<response.output_item.done>.output_index:
      int', '[]<response.output_item.done>.sequence_number: int', '[]<response.output_item.done>.type: str', '[]<response.output_text.delta>.content_index:
      int', '[]<response.output_text.delta>.delta: str', '[]<response.output_text.delta>.item_id: str', '[]<response.output_text.delta>.logprobs[].bytes[]:
      int', '[]<response.output_text.delta>.logprobs[].logprob: float', '[]<response.output_text.delta>.logprobs[].token:
      str', '[]<response.output_text.delta>.logprobs[].top_logprobs[].bytes[]: int', '[]<response.output_text.delta>.logprobs[].top_logprobs[].logprob:
      float', '[]<response.output_text.delta>.logprobs[].top_logprobs[].token: str', '[]<response.output_text.delta>.output_index:
      int', '[]<response.output_text.delta>.sequence_number: int', '[]<response.output_text.delta>.type: str', '[]<response.output_text.done>.content_index:
      int', '[]<response.output_text.done>.item_id: str', '[]<response.output_text.done>.logprobs[].bytes[]: int',
    '[]<response.output_text.done>.logprobs[].logprob: float', '[]<response.output_text.done>.logprobs[].token:
      str', '[]<response.output_text.done>.logprobs[].top_logprobs[].bytes[]: int', '[]<response.output_text.done>.logprobs[].top_logprobs[].logprob:
      float', '[]<response.output_text.done>.logprobs[].top_logprobs[].token: str', '[]<response.output_text.done>.output_index:
      int', '[]<response.output_text.done>.sequence_number: int', '[]<response.output_text.done>.text: str', '[]<response.output_text.done>.type:
      str', '[]<response.reasoning_summary_part.added>.item_id: str', '[]<response.reasoning_summary_part.added>.output_index:
      int', '[]<response.reasoning_summary_part.added>.part<summary_text>.text: str', '[]<response.reasoning_summary_part.added>.part<summary_text>.type:
      str', '[]<response.reasoning_summary_part.added>.sequence_number: int', '[]<response.reasoning_summary_part.added>.summary_index:
      int', '[]<response.reasoning_summary_part.added>.type: str', '[]<response.reasoning_summary_part.done>.item_id:
      str', '[]<response.reasoning_summary_part.done>.output_index: int', '[]<response.reasoning_summary_part.done>.part<summary_text>.text:
      str', '[]<response.reasoning_summary_part.done>.part<summary_text>.type: str', '[]<response.reasoning_summary_part.done>.sequence_number:
      int', '[]<response.reasoning_summary_part.done>.summary_index: int', '[]<response.reasoning_summary_part.done>.type:
      str', '[]<response.reasoning_summary_text.delta>.delta: str', '[]<response.reasoning_summary_text.delta>.item_id:
      str', '[]<response.reasoning_summary_text.delta>.output_index: int', '[]<response.reasoning_summary_text.delta>.sequence_number:
      int', '[]<response.reasoning_summary_text.delta>.summary_index: int', '[]<response.reasoning_summary_text.delta>.type:
      str', '[]<response.reasoning_summary_text.done>.item_id: str', '[]<response.reasoning_summary_text.done>.output_index:
      int', '[]<response.reasoning_summary_text.done>.sequence_number: int', '[]<response.reasoning_summary_text.done>.summary_index:
      int', '[]<response.reasoning_summary_text.done>.text: str', '[]<response.reasoning_summary_text.done>.type:
      str', '[]<response.reasoning_text.delta>.content_index: int', '[]<response.reasoning_text.delta>.delta: str',
    '[]<response.reasoning_text.delta>.item_id: str', '[]<response.reasoning_text.delta>.output_index: int', '[]<response.reasoning_text.delta>.sequence_number:
      int', '[]<response.reasoning_text.delta>.type: str', '[]<response.reasoning_text.done>.content_index: int',
    '[]<response.reasoning_text.done>.item_id: str', '[]<response.reasoning_text.done>.output_index: int', '[]<response.reasoning_text.done>.sequence_number:
      int', '[]<response.reasoning_text.done>.text: str', '[]<response.reasoning_text.done>.type: str']
- method: POST
  path: /v1/responses
  body:
    input: Oslo?
    temperature: 0
    tools:
    - type: function
      name: weather
      parameters:
        type: object
        properties:
          city: {type: string}
        required: [city]
    tool_choice: required
    parallel_tool_calls: false
  status: 200
  reply: ['.created_at: int', .error, '.id: str', .incomplete_details, .instructions, .max_output_tokens, .metadata,
    '.model: str', '.object: str', '.output[]<function_call>.arguments: str', '.output[]<function_call>.call_id:
      str', '.output[]<function_call>.id: str', '.output[]<function_call>.name: str', '.output[]<function_call>.status:
      str', '.output[]<function_call>.type: str', '.output[]<reasoning>.content[]<reasoning_text>.text: str', '.output[]<reasoning>.content[]<reasoning_text>.type:
      str', '.output[]<reasoning>.id: str', '.output[]<reasoning>.status: str', '.output[]<reasoning>.summary[]<summary_text>.text:
      str', '.output[]<reasoning>.summary[]<summary_text>.type: str', '.output[]<reasoning>.type: str', '.parallel_tool_calls:
      bool', .reasoning.effort, .reasoning.summary, '.reasoning_cut: bool', '.status: str', '.store: bool', '.temperature:
      float', '.text.format<text>.type: str', '.tool_choice: str', '.tools[]<function>.name: str', '.tools[]<function>.parameters<object>.properties.city<string>.type:
      str', '.tools[]<function>.parameters<object>.required[]: str', '.tools[]<function>.parameters<object>.type:
      str', '.tools[]<function>.type: str', '.top_p: float', '.truncation: str', '.usage.input_tokens: int', '.usage.input_tokens_details.cache_write_tokens:
      int', '.usage.input_tokens_details.cached_tokens: int', '.usage.output_tokens: int', '.usage.output_tokens_details.reasoning_tokens:
      int', '.usage.total_tokens: int']
- method: POST
  path: /v1/responses
  body:
    input: Oslo?
    temperature: 0
    tools:
    - type: function
      name: weather
      parameters:
        type: object
        properties:
          city: {type: string}
        required: [city]
    tool_choice: required
    parallel_tool_calls: false
    stream: true
    stream_options: {include_usage: true}
  status: 200
  reply: ['[]<response.completed>.response.created_at: int', '[]<response.completed>.response.error', '[]<response.completed>.response.id:
      str', '[]<response.completed>.response.incomplete_details', '[]<response.completed>.response.instructions',
    '[]<response.completed>.response.max_output_tokens', '[]<response.completed>.response.metadata', '[]<response.completed>.response.model:
      str', '[]<response.completed>.response.object: str', '[]<response.completed>.response.output[]<function_call>.arguments:
      str', '[]<response.completed>.response.output[]<function_call>.call_id: str', '[]<response.completed>.response.output[]<function_call>.id:
      str', '[]<response.completed>.response.output[]<function_call>.name: str', '[]<response.completed>.response.output[]<function_call>.status:
      str', '[]<response.completed>.response.output[]<function_call>.type: str', '[]<response.completed>.response.output[]<reasoning>.content[]<reasoning_text>.text:
      str', '[]<response.completed>.response.output[]<reasoning>.content[]<reasoning_text>.type: str', '[]<response.completed>.response.output[]<reasoning>.id:
      str', '[]<response.completed>.response.output[]<reasoning>.status: str', '[]<response.completed>.response.output[]<reasoning>.summary[]<summary_text>.text:
      str', '[]<response.completed>.response.output[]<reasoning>.summary[]<summary_text>.type: str', '[]<response.completed>.response.output[]<reasoning>.type:
      str', '[]<response.completed>.response.parallel_tool_calls: bool', '[]<response.completed>.response.reasoning.effort',
    '[]<response.completed>.response.reasoning.summary', '[]<response.completed>.response.reasoning_cut: bool',
    '[]<response.completed>.response.status: str', '[]<response.completed>.response.store: bool', '[]<response.completed>.response.temperature:
      float', '[]<response.completed>.response.text.format<text>.type: str', '[]<response.completed>.response.tool_choice:
      str', '[]<response.completed>.response.tools[]<function>.name: str', '[]<response.completed>.response.tools[]<function>.parameters<object>.properties.city<string>.type:
      str', '[]<response.completed>.response.tools[]<function>.parameters<object>.required[]: str', '[]<response.completed>.response.tools[]<function>.parameters<object>.type:
      str', '[]<response.completed>.response.tools[]<function>.type: str', '[]<response.completed>.response.top_p:
      float', '[]<response.completed>.response.truncation: str', '[]<response.completed>.response.usage.input_tokens:
      int', '[]<response.completed>.response.usage.input_tokens_details.cache_write_tokens: int', '[]<response.completed>.response.usage.input_tokens_details.cached_tokens:
      int', '[]<response.completed>.response.usage.output_tokens: int', '[]<response.completed>.response.usage.output_tokens_details.reasoning_tokens:
      int', '[]<response.completed>.response.usage.total_tokens: int', '[]<response.completed>.sequence_number:
      int', '[]<response.completed>.type: str', '[]<response.content_part.added>.content_index: int', '[]<response.content_part.added>.item_id:
      str', '[]<response.content_part.added>.output_index: int', '[]<response.content_part.added>.part<reasoning_text>.text:
      str', '[]<response.content_part.added>.part<reasoning_text>.type: str', '[]<response.content_part.added>.sequence_number:
      int', '[]<response.content_part.added>.type: str', '[]<response.content_part.done>.content_index: int', '[]<response.content_part.done>.item_id:
      str', '[]<response.content_part.done>.output_index: int', '[]<response.content_part.done>.part<reasoning_text>.text:
      str', '[]<response.content_part.done>.part<reasoning_text>.type: str', '[]<response.content_part.done>.sequence_number:
      int', '[]<response.content_part.done>.type: str', '[]<response.created>.response.created_at: int', '[]<response.created>.response.error',
    '[]<response.created>.response.id: str', '[]<response.created>.response.incomplete_details', '[]<response.created>.response.instructions',
    '[]<response.created>.response.max_output_tokens', '[]<response.created>.response.metadata', '[]<response.created>.response.model:
      str', '[]<response.created>.response.object: str', '[]<response.created>.response.output', '[]<response.created>.response.parallel_tool_calls:
      bool', '[]<response.created>.response.reasoning.effort', '[]<response.created>.response.reasoning.summary',
    '[]<response.created>.response.status: str', '[]<response.created>.response.store: bool', '[]<response.created>.response.temperature:
      float', '[]<response.created>.response.text.format<text>.type: str', '[]<response.created>.response.tool_choice:
      str', '[]<response.created>.response.tools[]<function>.name: str', '[]<response.created>.response.tools[]<function>.parameters<object>.properties.city<string>.type:
      str', '[]<response.created>.response.tools[]<function>.parameters<object>.required[]: str', '[]<response.created>.response.tools[]<function>.parameters<object>.type:
      str', '[]<response.created>.response.tools[]<function>.type: str', '[]<response.created>.response.top_p: float',
    '[]<response.created>.response.truncation: str', '[]<response.created>.response.usage', '[]<response.created>.sequence_number:
      int', '[]<response.created>.type: str', '[]<response.function_call_arguments.delta>.delta: str', '[]<response.function_call_arguments.delta>.item_id:
      str', '[]<response.function_call_arguments.delta>.output_index: int', '[]<response.function_call_arguments.delta>.sequence_number:
      int', '[]<response.function_call_arguments.delta>.type: str', '[]<response.function_call_arguments.done>.arguments:
      str', '[]<response.function_call_arguments.done>.item_id: str', '[]<response.function_call_arguments.done>.name:
      str', '[]<response.function_call_arguments.done>.output_index: int', '[]<response.function_call_arguments.done>.sequence_number:
      int', '[]<response.function_call_arguments.done>.type: str', '[]<response.in_progress>.response.created_at:
      int', '[]<response.in_progress>.response.error', '[]<response.in_progress>.response.id: str', '[]<response.in_progress>.response.incomplete_details',
    '[]<response.in_progress>.response.instructions', '[]<response.in_progress>.response.max_output_tokens', '[]<response.in_progress>.response.metadata',
    '[]<response.in_progress>.response.model: str', '[]<response.in_progress>.response.object: str', '[]<response.in_progress>.response.output',
    '[]<response.in_progress>.response.parallel_tool_calls: bool', '[]<response.in_progress>.response.reasoning.effort',
    '[]<response.in_progress>.response.reasoning.summary', '[]<response.in_progress>.response.status: str', '[]<response.in_progress>.response.store:
      bool', '[]<response.in_progress>.response.temperature: float', '[]<response.in_progress>.response.text.format<text>.type:
      str', '[]<response.in_progress>.response.tool_choice: str', '[]<response.in_progress>.response.tools[]<function>.name:
      str', '[]<response.in_progress>.response.tools[]<function>.parameters<object>.properties.city<string>.type:
      str', '[]<response.in_progress>.response.tools[]<function>.parameters<object>.required[]: str', '[]<response.in_progress>.response.tools[]<function>.parameters<object>.type:
      str', '[]<response.in_progress>.response.tools[]<function>.type: str', '[]<response.in_progress>.response.top_p:
      float', '[]<response.in_progress>.response.truncation: str', '[]<response.in_progress>.response.usage', '[]<response.in_progress>.sequence_number:
      int', '[]<response.in_progress>.type: str', '[]<response.output_item.added>.item<function_call>.arguments:
      str', '[]<response.output_item.added>.item<function_call>.call_id: str', '[]<response.output_item.added>.item<function_call>.id:
      str', '[]<response.output_item.added>.item<function_call>.name: str', '[]<response.output_item.added>.item<function_call>.status:
      str', '[]<response.output_item.added>.item<function_call>.type: str', '[]<response.output_item.added>.item<reasoning>.content',
    '[]<response.output_item.added>.item<reasoning>.id: str', '[]<response.output_item.added>.item<reasoning>.status:
      str', '[]<response.output_item.added>.item<reasoning>.summary', '[]<response.output_item.added>.item<reasoning>.type:
      str', '[]<response.output_item.added>.output_index: int', '[]<response.output_item.added>.sequence_number:
      int', '[]<response.output_item.added>.type: str', '[]<response.output_item.done>.item<function_call>.arguments:
      str', '[]<response.output_item.done>.item<function_call>.call_id: str', '[]<response.output_item.done>.item<function_call>.id:
      str', '[]<response.output_item.done>.item<function_call>.name: str', '[]<response.output_item.done>.item<function_call>.status:
      str', '[]<response.output_item.done>.item<function_call>.type: str', '[]<response.output_item.done>.item<reasoning>.content[]<reasoning_text>.text:
      str', '[]<response.output_item.done>.item<reasoning>.content[]<reasoning_text>.type: str', '[]<response.output_item.done>.item<reasoning>.id:
      str', '[]<response.output_item.done>.item<reasoning>.status: str', '[]<response.output_item.done>.item<reasoning>.summary[]<summary_text>.text:
      str', '[]<response.output_item.done>.item<reasoning>.summary[]<summary_text>.type: str', '[]<response.output_item.done>.item<reasoning>.type:
      str', '[]<response.output_item.done>.output_index: int', '[]<response.output_item.done>.sequence_number: int',
    '[]<response.output_item.done>.type: str', '[]<response.reasoning_summary_part.added>.item_id: str', '[]<response.reasoning_summary_part.added>.output_index:
      int', '[]<response.reasoning_summary_part.added>.part<summary_text>.text: str', '[]<response.reasoning_summary_part.added>.part<summary_text>.type:
      str', '[]<response.reasoning_summary_part.added>.sequence_number: int', '[]<response.reasoning_summary_part.added>.summary_index:
      int', '[]<response.reasoning_summary_part.added>.type: str', '[]<response.reasoning_summary_part.done>.item_id:
      str', '[]<response.reasoning_summary_part.done>.output_index: int', '[]<response.reasoning_summary_part.done>.part<summary_text>.text:
      str', '[]<response.reasoning_summary_part.done>.part<summary_text>.type: str', '[]<response.reasoning_summary_part.done>.sequence_number:
      int', '[]<response.reasoning_summary_part.done>.summary_index: int', '[]<response.reasoning_summary_part.done>.type:
      str', '[]<response.reasoning_summary_text.delta>.delta: str', '[]<response.reasoning_summary_text.delta>.item_id:
      str', '[]<response.reasoning_summary_text.delta>.output_index: int', '[]<response.reasoning_summary_text.delta>.sequence_number:
      int', '[]<response.reasoning_summary_text.delta>.summary_index: int', '[]<response.reasoning_summary_text.delta>.type:
      str', '[]<response.reasoning_summary_text.done>.item_id: str', '[]<response.reasoning_summary_text.done>.output_index:
      int', '[]<response.reasoning_summary_text.done>.sequence_number: int', '[]<response.reasoning_summary_text.done>.summary_index:
      int', '[]<response.reasoning_summary_text.done>.text: str', '[]<response.reasoning_summary_text.done>.type:
      str', '[]<response.reasoning_text.delta>.content_index: int', '[]<response.reasoning_text.delta>.delta: str',
    '[]<response.reasoning_text.delta>.item_id: str', '[]<response.reasoning_text.delta>.output_index: int', '[]<response.reasoning_text.delta>.sequence_number:
      int', '[]<response.reasoning_text.delta>.type: str', '[]<response.reasoning_text.done>.content_index: int',
    '[]<response.reasoning_text.done>.item_id: str', '[]<response.reasoning_text.done>.output_index: int', '[]<response.reasoning_text.done>.sequence_number:
      int', '[]<response.reasoning_text.done>.text: str', '[]<response.reasoning_text.done>.type: str']
- method: POST
  path: /v1/chat/completions
  body:
    messages:
    - {role: system, content: Hi}
    - role: developer
      content:
      - {type: text, text: Ho}
    - {role: user, content: 'Oslo?', name: a}
    - role: assistant
      content: null
      reasoning: Hm
      tool_calls:
      - id: c
        type: function
        function: {name: weather, arguments: '{"city": "Oslo"}'}
    - {role: tool, tool_call_id: c, content: 7 degrees}
    temperature: 0
    tools:
    - type: function
      function:
        name: weather
        parameters:
          type: object
          properties:
            city: {type: string}
          required: [city]
  status: 200
  reply: ['.choices[].finish_reason: str', '.choices[].index: int', '.choices[].logprobs', '.choices[].message.content:
      str', '.choices[].message.reasoning: str', '.choices[].message.refusal', '.choices[].message.role: str', '.choices[].reasoning_cut:
      bool', '.created: int', '.id: str', '.model: str', '.object: str', '.usage.completion_tokens: int', '.usage.completion_tokens_details.reasoning_tokens:
      int', '.usage.prompt_tokens: int', '.usage.prompt_tokens_details.cached_tokens: int', '.usage.total_tokens:
      int']
- method: POST
  path: /v1/chat/completions
  body:
    messages:
    - {role: user, content: A hero.}
    temperature: 0
    response_format:
      type: json_schema
      json_schema:
        name: hero
        schema:
          type: object
          properties:
            name: {type: string}
            age: {type: integer}
          required: [name, age]
          additionalProperties: false
    show_schema: true
  status: 200
  reply: ['.choices[].finish_reason: str', '.choices[].index: int', '.choices[].logprobs', '.choices[].message.content:
      str', '.choices[].message.reasoning: str', '.choices[].message.refusal', '.choices[].message.role: str', '.choices[].reasoning_cut:
      bool', '.created: int', '.id: str', '.model: str', '.object: str', '.usage.completion_tokens: int', '.usage.completion_tokens_details.reasoning_tokens:
      int', '.usage.prompt_tokens: int', '.usage.prompt_tokens_details.cached_tokens: int', '.usage.total_tokens:
      int']
- method: POST
  path: /v1/completions
  body: {prompt: '<|im_start|>assistant

      ', echo: true}
  status: 200
  reply: ['.choices[].finish_reason: str', '.choices[].index: int', '.choices[].logprobs', '.choices[].reasoning_cut:
      bool', '.choices[].text: str', '.created: int', '.id: str', '.model: str', '.object: str', '.usage.completion_tokens:
      int', '.usage.completion_tokens_details.reasoning_tokens: int', '.usage.prompt_tokens: int', '.usage.prompt_tokens_details.cached_tokens:
      int', '.usage.total_tokens: int']
- method: POST
  path: /v1/responses
  body:
    input:
    - {role: user, content: 'Oslo?'}
    - {type: function_call, call_id: c, name: weather, arguments: '{}'}
    - {type: function_call_output, call_id: c, output: 7 degrees}
    temperature: 0
    tools:
    - type: function
      name: weather
      parameters:
        type: object
        properties:
          city: {type: string}
        required: [city]
  status: 200
  reply: ['.created_at: int', .error, '.id: str', .incomplete_details, .instructions, .max_output_tokens, .metadata,
    '.model: str', '.object: str', '.output[]<message>.content[]<output_text>.annotations', '.output[]<message>.content[]<output_text>.logprobs',
    '.output[]<message>.content[]<output_text>.text: str', '.output[]<message>.content[]<output_text>.type: str',
    '.output[]<message>.id: str', '.output[]<message>.role: str', '.output[]<message>.status: str', '.output[]<message>.type:
      str', '.output[]<reasoning>.content[]<reasoning_text>.text: str', '.output[]<reasoning>.content[]<reasoning_text>.type:
      str', '.output[]<reasoning>.id: str', '.output[]<reasoning>.status: str', '.output[]<reasoning>.summary[]<summary_text>.text:
      str', '.output[]<reasoning>.summary[]<summary_text>.type: str', '.output[]<reasoning>.type: str', '.parallel_tool_calls:
      bool', .reasoning.effort, .reasoning.summary, '.reasoning_cut: bool', '.status: str', '.store: bool', '.temperature:
      float', '.text.format<text>.type: str', '.tool_choice: str', '.tools[]<function>.name: str', '.tools[]<function>.parameters<object>.properties.city<string>.type:
      str', '.tools[]<function>.parameters<object>.required[]: str', '.tools[]<function>.parameters<object>.type:
      str', '.tools[]<function>.type: str', '.top_p: float', '.truncation: str', '.usage.input_tokens: int', '.usage.input_tokens_details.cache_write_tokens:
      int', '.usage.input_tokens_details.cached_tokens: int', '.usage.output_tokens: int', '.usage.output_tokens_details.reasoning_tokens:
      int', '.usage.total_tokens: int']
- method: POST
  path: /v1/responses
  body:
    input: A hero.
    temperature: 0
    max_output_tokens: 4
    text:
      format:
        type: json_schema
        name: h
        schema:
          type: object
          properties:
            name: {type: string}
            age: {type: integer}
          required: [name, age]
          additionalProperties: false
  status: 200
  reply: ['.created_at: int', .error, '.id: str', '.incomplete_details.reason: str', .instructions, '.max_output_tokens:
      int', .metadata, '.model: str', '.object: str', '.output[]<message>.content[]<output_text>.annotations', '.output[]<message>.content[]<output_text>.logprobs',
    '.output[]<message>.content[]<output_text>.text: str', '.output[]<message>.content[]<output_text>.type: str',
    '.output[]<message>.id: str', '.output[]<message>.role: str', '.output[]<message>.status: str', '.output[]<message>.type:
      str', '.parallel_tool_calls: bool', .reasoning.effort, .reasoning.summary, '.reasoning_cut: bool', '.status:
      str', '.store: bool', '.temperature: float', '.text.format<json_schema>.name: str', '.text.format<json_schema>.schema<object>.additionalProperties:
      bool', '.text.format<json_schema>.schema<object>.properties.age<integer>.type: str', '.text.format<json_schema>.schema<object>.properties.name<string>.type:
      str', '.text.format<json_schema>.schema<object>.required[]: str', '.text.format<json_schema>.schema<object>.type:
      str', '.text.format<json_schema>.type: str', '.tool_choice: str', .tools, '.top_p: float', '.truncation: str',
    '.usage.input_tokens: int', '.usage.input_tokens_details.cache_write_tokens: int', '.usage.input_tokens_details.cached_tokens:
      int', '.usage.output_tokens: int', '.usage.output_tokens_details.reasoning_tokens: int', '.usage.total_tokens:
      int']
- method: POST
  path: /v1/schemas/check
  body: {type: array, uniqueItems: true, title: t}
  status: 200
  reply: ['.annotations[].keyword: str', '.annotations[].path: str', '.annotations[].reason', '.backend: str', '.checked_afterwards[].keyword:
      str', '.checked_afterwards[].path: str', '.checked_afterwards[].reason: str', '.compile_ms: float', .error,
    '.masked[].keyword: str', '.masked[].path: str', '.masked[].reason', .refused, '.served: bool']
- method: POST
  path: /v1/schemas/check
  body: {$ref: '#/gone'}
  status: 200
  reply: [.annotations, .backend, .checked_afterwards, '.compile_ms: float', '.error: str', .masked, '.refused[].keyword:
      str', '.refused[].path: str', '.refused[].reason: str', '.served: bool']
- method: POST
  path: /v1/chat/completions
  body:
    messages:
    - {role: user, content: Count.}
    temperature: 0
    n: 99
  status: 400
  reply: ['.error<invalid_request_error>.code: str', '.error<invalid_request_error>.message: str', '.error<invalid_request_error>.param:
      str', '.error<invalid_request_error>.type: str']
- method: GET
  path: /v1/models
  body: null
  status: 200
  reply: ['.data[].created: int', '.data[].id: str', '.data[].max_model_len: int', '.data[].object: str', '.data[].owned_by:
      str', '.object: str']
- method: GET
  path: /v1/models/acme/tiny
  body: null
  status: 200
  reply: ['.created: int', '.id: str', '.max_model_len: int', '.object: str', '.owned_by: str']
- method: GET
  path: /health
  body: null
  status: 200
  reply: ['.status: str']
- method: GET
  path: /health/ready
  body: null
  status: 200
  reply: ['.status: str']
- method: GET
  path: /health/live
  body: null
  status: 200
  reply: ['.status: str']
- method: GET
  path: /nowhere
  body: null
  status: 404
  reply: ['.error<not_found_error>.code: str', '.error<not_found_error>.message: str', .error<not_found_error>.param,
    '.error<not_found_error>.type: str']
request_fields:
  /v1/chat/completions:
    body:
      messages:
      - {role: user, content: Count.}
      temperature: 0
    fields: [model, stream, stream_options, n, seed, temperature, top_p, top_k, min_p, repetition_penalty, presence_penalty,
      frequency_penalty, logit_bias, min_tokens, stop, stop_token_ids, include_stop_str_in_output, ignore_eos, skip_special_tokens,
      structured_outputs, thinking_token_budget, include_reasoning, cache_salt, return_token_ids, return_token_details,
      tools, tool_choice, parallel_tool_calls, top_logprobs, chat_template_kwargs, show_schema, messages, max_tokens,
      max_completion_tokens, response_format, reasoning_effort, logprobs, add_generation_prompt, continue_final_message,
      modalities, web_search_options, stream_options.include_usage, structured_outputs.json, structured_outputs.regex,
      structured_outputs.choice, structured_outputs.grammar, structured_outputs.json_object, structured_outputs.structural_tag,
      structured_outputs.disable_any_whitespace]
  /v1/completions:
    body: {prompt: '<|im_start|>assistant

        '}
    fields: [model, stream, stream_options, n, seed, temperature, top_p, top_k, min_p, repetition_penalty, presence_penalty,
      frequency_penalty, logit_bias, min_tokens, stop, stop_token_ids, include_stop_str_in_output, ignore_eos, skip_special_tokens,
      structured_outputs, thinking_token_budget, include_reasoning, cache_salt, return_token_ids, return_token_details,
      prompt, max_tokens, response_format, logprobs, echo, best_of, add_special_tokens, stream_options.include_usage,
      structured_outputs.json, structured_outputs.regex, structured_outputs.choice, structured_outputs.grammar,
      structured_outputs.json_object, structured_outputs.structural_tag, structured_outputs.disable_any_whitespace]
  /v1/responses:
    body: {input: Count.}
    fields: [model, stream, stream_options, n, seed, temperature, top_p, top_k, min_p, repetition_penalty, presence_penalty,
      frequency_penalty, logit_bias, min_tokens, stop, stop_token_ids, include_stop_str_in_output, ignore_eos, skip_special_tokens,
      structured_outputs, thinking_token_budget, include_reasoning, cache_salt, return_token_ids, return_token_details,
      tools, tool_choice, parallel_tool_calls, top_logprobs, chat_template_kwargs, show_schema, input, instructions,
      max_output_tokens, text, reasoning, include, metadata, truncation, stream_options.include_usage, structured_outputs.json,
      structured_outputs.regex, structured_outputs.choice, structured_outputs.grammar, structured_outputs.json_object,
      structured_outputs.structural_tag, structured_outputs.disable_any_whitespace]
metrics: ['thinkgate:e2e_request_latency_seconds_bucket le model_name', 'thinkgate:e2e_request_latency_seconds_count
    model_name', 'thinkgate:e2e_request_latency_seconds_created model_name', 'thinkgate:e2e_request_latency_seconds_sum
    model_name', 'thinkgate:engine_ready model_name', 'thinkgate:engine_restarts_created model_name', 'thinkgate:engine_restarts_total
    model_name', 'thinkgate:forced_tokens_created model_name', 'thinkgate:forced_tokens_total model_name', 'thinkgate:generation_tokens_created
    model_name', 'thinkgate:generation_tokens_total model_name', 'thinkgate:grammar_compile_seconds_bucket le model_name',
  'thinkgate:grammar_compile_seconds_count model_name', 'thinkgate:grammar_compile_seconds_created model_name',
  'thinkgate:grammar_compile_seconds_sum model_name', 'thinkgate:inter_token_latency_seconds_bucket le model_name',
  'thinkgate:inter_token_latency_seconds_count model_name', 'thinkgate:inter_token_latency_seconds_created model_name',
  'thinkgate:inter_token_latency_seconds_sum model_name', 'thinkgate:kv_cache_usage_perc model_name', 'thinkgate:num_preemptions_created
    model_name', 'thinkgate:num_preemptions_total model_name', 'thinkgate:num_requests_running model_name', 'thinkgate:num_requests_waiting
    model_name', 'thinkgate:prefix_cache_hits_created model_name', 'thinkgate:prefix_cache_hits_total model_name',
  'thinkgate:prefix_cache_queries_created model_name', 'thinkgate:prefix_cache_queries_total model_name', 'thinkgate:prompt_tokens_created
    model_name', 'thinkgate:prompt_tokens_total model_name', 'thinkgate:reasoning_cuts_created model_name', 'thinkgate:reasoning_cuts_total
    model_name', 'thinkgate:reasoning_tokens_created model_name', 'thinkgate:reasoning_tokens_total model_name',
  'thinkgate:redraws_created model_name', 'thinkgate:redraws_total model_name', 'thinkgate:request_failure_created
    code model_name', 'thinkgate:request_failure_total code model_name', 'thinkgate:request_queue_time_seconds_bucket
    le model_name', 'thinkgate:request_queue_time_seconds_count model_name', 'thinkgate:request_queue_time_seconds_created
    model_name', 'thinkgate:request_queue_time_seconds_sum model_name', 'thinkgate:request_success_created finished_reason
    model_name', 'thinkgate:request_success_total finished_reason model_name', 'thinkgate:request_time_per_output_token_seconds_bucket
    le model_name', 'thinkgate:request_time_per_output_token_seconds_count model_name', 'thinkgate:request_time_per_output_token_seconds_created
    model_name', 'thinkgate:request_time_per_output_token_seconds_sum model_name', 'thinkgate:spec_decode_draft_length_bucket
    le model_name', 'thinkgate:spec_decode_draft_length_count model_name', 'thinkgate:spec_decode_draft_length_created
    model_name', 'thinkgate:spec_decode_draft_length_sum model_name', 'thinkgate:spec_decode_num_accepted_tokens_created
    model_name phase', 'thinkgate:spec_decode_num_accepted_tokens_per_pos_created model_name position', 'thinkgate:spec_decode_num_accepted_tokens_per_pos_total
    model_name position', 'thinkgate:spec_decode_num_accepted_tokens_total model_name phase', 'thinkgate:spec_decode_num_draft_tokens_created
    model_name phase', 'thinkgate:spec_decode_num_draft_tokens_per_pos_created model_name position', 'thinkgate:spec_decode_num_draft_tokens_per_pos_total
    model_name position', 'thinkgate:spec_decode_num_draft_tokens_total model_name phase', 'thinkgate:spec_decode_num_drafts_created
    model_name phase', 'thinkgate:spec_decode_num_drafts_total model_name phase', 'thinkgate:time_to_first_token_seconds_bucket
    le model_name', 'thinkgate:time_to_first_token_seconds_count model_name', 'thinkgate:time_to_first_token_seconds_created
    model_name', 'thinkgate:time_to_first_token_seconds_sum model_name']
compose_variables: [THINKGATE_API_KEY, THINKGATE_ARGS, THINKGATE_GPUS, THINKGATE_PORT, TORCH_VERSION, TORCH_INDEX_URL,
  HF_TOKEN]
