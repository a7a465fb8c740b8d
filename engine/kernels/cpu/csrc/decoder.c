// Dense decoder layers in one call. Nine calls from Python for each would take longer than a small draft's
// layer.
#include "system.h"

typedef struct {
    float *normed, *wide, *narrow, *mixed;
} Activations;

static bool run_layer(const Backend *backend, const DecoderLayer *layer, const KvCache *cache,
                      const Batch *batch, const int32_t *rope_positions, const int32_t *slots, float *update,
                      float *residual, Activations a) {
    int32_t tokens = batch->tokens, size = layer->qkv.inputs, heads = layer->out.inputs / cache->head_size;
    backend->add_norm(update, residual, &layer->attention_norm, tokens, size, a.normed, residual);
    if (!backend->gemm(&layer->qkv, a.normed, tokens, a.wide))
        return false;
    backend->rotate_and_store(a.wide, &layer->rope, rope_positions, slots, tokens, heads, cache, a.narrow);
    if (!backend->attend(a.narrow, heads, cache, batch, &layer->attention, a.mixed) ||
        !backend->gemm(&layer->out, a.mixed, tokens, update))
        return false;
    backend->add_norm(update, residual, &layer->mlp_norm, tokens, size, a.normed, residual);
    if (!backend->gemm(&layer->gate_up, a.normed, tokens, a.wide))
        return false;
    backend->silu_multiply(a.wide, tokens, layer->down.inputs, a.narrow);
    return backend->gemm(&layer->down, a.narrow, tokens, update);
}

bool tg_decoder_layers(const Backend *backend, const DecoderLayer *layers, const KvCache *caches,
                       int32_t count, const Batch *batch, const int32_t *rope_positions, const int32_t *slots,
                       float *update, float *residual) {
    // All layers have the shapes of the first.
    size_t tokens = batch->tokens, normed = tokens * layers->qkv.inputs, mixed = tokens * layers->out.inputs;
    size_t wide = tokens * MAX(layers->qkv.outputs, layers->gate_up.outputs);
    size_t narrow = MAX(mixed, tokens * layers->down.inputs);
    float *memory = allocate((normed + wide + narrow + mixed) * sizeof(float));
    if (!memory)
        return false;
    Activations activations = {memory, memory + normed, memory + normed + wide,
                               memory + normed + wide + narrow};
    bool done = true;
    for (int32_t index = 0; index < count && done; index++)
        done = run_layer(backend, &layers[index], &caches[index], batch, rope_positions, slots, update,
                         residual, activations);
    free(memory);
    return done;
}
