// The CPU kernels' interface, which `abi.py` mirrors. Activations are contiguous float32.
//
// Every kernel is batch invariant: a token's result comes from the same operations in the same order,
// whatever else is in the batch and however the work is shared among threads. For that, the sources are built
// with -ffp-contract=off and ask for each fused multiply-add by name.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))

// FLOAT8 is E4M3, and only for a KV cache.
typedef enum { FLOAT32, BFLOAT16, FLOAT16, FLOAT8, INT8, INT4, MXFP4, NVFP4 } Format;

// Inputs are padded with zeros to a multiple of INPUT_BLOCK. A group of 4-bit weights is a multiple of that,
// and divides MAX_GROUP_SIZE.
enum { INPUT_BLOCK = 32, MAX_GROUP_SIZE = 128 };

// A weight matrix in panels of `Backend.panel` outputs, so that a GEMM reads it as one stream.
//
// A panel is [inputs][panel]. BFLOAT16 is [inputs / 2][panel][2], as the dot product instruction wants it.
// A 4-bit format is, for each group of inputs, [group_size / 8][panel] words of nibbles and then the group's
// parameters: [panel] words for INT4, [panel] bytes for MXFP4, and [2][panel] bytes for NVFP4. They are those
// of `Matrix4Bit` in matrices.py, transposed.
typedef struct {
    void *data;
    float *scales;     // NULL, or one for each output, padded to whole panels.
    const float *bias; // Or NULL.
    int64_t panel_bytes;
    int32_t format, outputs, inputs;
    int32_t group_size; // The 4-bit formats alone.
    bool round_inputs;  // Where that is faster: to bfloat16 for BFLOAT16, and to int8 for INT4.
} Matrix;

typedef struct {
    const float *weight; // NULL: no norm.
    float epsilon;
} Norm;

typedef struct {
    const float *table; // [positions][2 * pairs]: cosines, then sines.
    int32_t positions, pairs;
    Norm query_norm, key_norm;
} Rope;

typedef struct {
    void *keys, *values;              // [slots][kv_heads][head_size], with these strides.
    int64_t slot_stride, head_stride; // In elements.
    int32_t format, kv_heads, head_size;
    float key_scale, value_scale; // What is read is multiplied by these.
} KvCache;

typedef struct {
    const int32_t *positions;       // [tokens]
    const int32_t *query_starts;    // [requests + 1]. Tokens past the last are padding.
    const int32_t *request_indices; // [requests]: rows of `block_table`.
    const int32_t *block_table;
    const int64_t *skips; // [tokens], or NULL. Bit j hides the key j + 1 places before a token's own.
    int32_t tokens, requests, table_stride, block_size;
    int32_t block_stride; // In slots.
    int32_t column_mask;  // Of `block_table`, which for a window is a ring.
} Batch;

typedef struct {
    float scale;
    float softcap;      // 0: none.
    int32_t window;     // 0: none.
    bool bidirectional; // A query also sees its request's later tokens, within the window.
    const float *sinks; // [heads], or NULL.
} AttentionParams;

typedef struct {
    Norm attention_norm, mlp_norm;
    Matrix qkv, out, gate_up, down;
    Rope rope;
    AttentionParams attention;
} DecoderLayer;

// These three are `DeltaParams`, `LayerState` and a row of `StateMetadata.requests` in types.py.
enum { DELTA_CHUNK = 16 };

typedef struct {
    const float *conv, *decay_rates, *step_biases;
    Norm norm;
    int32_t conv_taps, key_heads, value_heads, key_size, value_size;
} DeltaParams;

typedef struct {
    float *states;
    void *log;
    float *terms;
    int32_t format, log_rows, log_width;
} LayerState;

typedef struct {
    int32_t first_token, start, end, slot, checkpoint, next_checkpoint;
} StateRequest;

typedef struct {
    const int32_t *key_low, *key_high, *positions, *top_k, *mask_indices;
    const float *temperature, *top_p, *min_p;
    const uint32_t *masks; // [masks][mask_words]
    int32_t mask_words;
} SamplingRows;

typedef struct {
    const void *data; // [rows][vocab_size], with `stride` elements from one row to the next.
    int64_t stride;
    int32_t format, rows, vocab_size;
} Logits;

// `PenaltyMetadata` in reference/penalties.py. `vocab_size` is the width of its three tables.
typedef struct {
    const int32_t *table_indices, *raw_indices, *drafts;
    const float *repetition, *presence, *frequency;
    const int16_t *counts;
    const float *biases;
    float *raw;
    int32_t max_drafts, vocab_size;
} Penalties;

typedef struct {
    int32_t *ids;            // [rows][width]
    float *chances;          // [rows][width] to rank candidates, or NULL to sample with a width of 1.
    float *allowed_logprobs; // This and the next are a `MaskReport`, or NULL.
    int32_t *unmasked_ids;
    int32_t width;
} Samples;

// The kernels, as compiled for one instruction set. The torch reference of the same name defines each result.
// Those that return a bool return false if they ran out of memory.
typedef struct {
    const char *name;
    int32_t panel;
    // `rows` has the address of each output's weights, which are in the matrix's own format.
    void (*pack)(const void *const *rows, Matrix *packed);
    void (*quantize)(const Matrix *source, Matrix *quantized);
    bool (*gemm)(const Matrix *matrix, const float *inputs, int32_t tokens, float *outputs);
    // `residual` may be NULL, and `stream` may be `residual`.
    void (*add_norm)(const float *update, const float *residual, const Norm *norm, int32_t tokens,
                     int32_t size, float *normed, float *stream);
    void (*silu_multiply)(const float *gate_up, int32_t tokens, int32_t size, float *outputs);
    void (*rotate_and_store)(const float *qkv, const Rope *rope, const int32_t *positions,
                             const int32_t *slots, int32_t tokens, int32_t heads, const KvCache *cache,
                             float *queries);
    bool (*attend)(const float *queries, int32_t heads, const KvCache *cache, const Batch *batch,
                   const AttentionParams *params, float *outputs);
    // This is both `sample` and `rank`. `penalties` may be NULL.
    bool (*sample)(const Logits *logits, const SamplingRows *rows, const Penalties *penalties,
                   const Samples *results);
    void (*sigmoid_multiply)(const float *values, const float *gates, int32_t tokens, int32_t size,
                             float *outputs);
    // It leaves the outputs of padding tokens as they are.
    bool (*delta_rule)(const float *projected, const float *gates, const DeltaParams *params,
                       const LayerState *cache, const StateRequest *requests, int32_t count, float *outputs);
} Backend;

// The backends that this CPU can run, fastest first, and then NULL.
EXPORT const Backend *tg_backend(int32_t rank);

EXPORT void tg_set_threads(int32_t count);

// Runs `count` dense layers in place on the residual stream, which is held as two terms to be added.
EXPORT bool tg_decoder_layers(const Backend *backend, const DecoderLayer *layers, const KvCache *caches,
                              int32_t count, const Batch *batch, const int32_t *rope_positions,
                              const int32_t *slots, float *update, float *residual);
