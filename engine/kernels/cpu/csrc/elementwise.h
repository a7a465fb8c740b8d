// The small steps of a decoder layer, each with one task for a token.

static void normalize(const float *values, const Norm *norm, int size, float *normed) {
    Floats squares = splat(0);
    for (int at = 0; at < size; at += LANES) {
        Floats part = load_within(FLOAT32, values, at, size);
        squares = multiply_add(part, part, squares);
    }
    float factor = 1 / sqrtf(sum_lanes(squares) / size + norm->epsilon);
    for (int at = 0; at < size; at++)
        normed[at] = values[at] * factor * norm->weight[at];
}

typedef struct {
    const float *update, *residual;
    const Norm *norm;
    int size;
    float *normed, *stream;
} NormJob;

static void add_norm_token(void *context, int64_t token) {
    const NormJob job = *(NormJob *)context;
    int64_t first = token * job.size;
    for (int64_t at = first; at < first + job.size; at++)
        job.stream[at] = job.residual ? job.update[at] + job.residual[at] : job.update[at];
    normalize(job.stream + first, job.norm, job.size, job.normed + first);
}

static void add_norm(const float *update, const float *residual, const Norm *norm, int32_t tokens,
                     int32_t size, float *normed, float *stream) {
    parallel_for(add_norm_token, &(NormJob){update, residual, norm, size, normed, stream}, tokens);
}

typedef struct {
    const float *gate_up;
    int size;
    float *outputs;
} SiluJob;

static void silu_multiply_token(void *context, int64_t token) {
    const SiluJob job = *(SiluJob *)context;
    const float *gates = job.gate_up + 2 * token * job.size;
    for (int at = 0; at < job.size; at += LANES) {
        Floats gate = load_within(FLOAT32, gates, at, job.size);
        Floats up = load_within(FLOAT32, gates + job.size, at, job.size);
        store_within(FLOAT32, job.outputs + token * job.size, at, job.size,
                     gate / (1 + exponential(-gate)) * up);
    }
}

static void silu_multiply(const float *gate_up, int32_t tokens, int32_t size, float *outputs) {
    parallel_for(silu_multiply_token, &(SiluJob){gate_up, size, outputs}, tokens);
}

typedef struct {
    const float *values, *gates;
    int size;
    float *outputs;
} SigmoidJob;

static void sigmoid_multiply_token(void *context, int64_t token) {
    const SigmoidJob job = *(SigmoidJob *)context;
    int64_t first = token * job.size;
    for (int at = 0; at < job.size; at += LANES) {
        Floats gate = load_within(FLOAT32, job.gates + first, at, job.size);
        Floats value = load_within(FLOAT32, job.values + first, at, job.size);
        store_within(FLOAT32, job.outputs + first, at, job.size, value / (1 + exponential(-gate)));
    }
}

static void sigmoid_multiply(const float *values, const float *gates, int32_t tokens, int32_t size,
                             float *outputs) {
    parallel_for(sigmoid_multiply_token, &(SigmoidJob){values, gates, size, outputs}, tokens);
}

typedef struct {
    const float *qkv;
    const Rope *rope;
    const int32_t *positions, *slots;
    int heads;
    const KvCache *cache;
    float *queries;
} RopeJob;

static void rotate_head(const float *head, const Norm *norm, const float *angles, int pairs, int size,
                        float *rotated) {
    if (norm->weight) {
        normalize(head, norm, size, rotated);
        head = rotated;
    }
    for (int at = 0; at < pairs; at++) {
        float low = head[at], high = head[pairs + at], cosine = angles[at], sine = angles[pairs + at];
        rotated[at] = low * cosine - high * sine;
        rotated[pairs + at] = high * cosine + low * sine;
    }
    for (int at = 2 * pairs; at < size; at++)
        rotated[at] = head[at];
}

static void store_head(const float *head, const KvCache *cache, void *tensor, int64_t index, float scale) {
    char *target = (char *)tensor + index * element_bytes(cache->format);
    for (int at = 0; at < cache->head_size; at += LANES) {
        Floats part = load_within(FLOAT32, head, at, cache->head_size);
        if (cache->format != FLOAT8) {
            store_within(cache->format, target, at, cache->head_size, part);
            continue;
        }
        Words codes = to_float8(part * (1 / scale));
        for (int lane = 0; lane < MIN(LANES, cache->head_size - at); lane++)
            ((uint8_t *)target)[at + lane] = codes[lane];
    }
}

static void rotate_and_store_token(void *context, int64_t token) {
    const RopeJob *job = context;
    const KvCache *cache = job->cache;
    int size = cache->head_size, pairs = job->rope->pairs;
    const float *angles =
        job->rope->table + (int64_t)MIN(job->positions[token], job->rope->positions - 1) * 2 * pairs;
    const float *head = job->qkv + token * (job->heads + 2 * cache->kv_heads) * size;
    for (int query = 0; query < job->heads; query++, head += size)
        rotate_head(head, &job->rope->query_norm, angles, pairs, size,
                    job->queries + (token * job->heads + query) * size);
    float key[size];
    for (int kv_head = 0; kv_head < cache->kv_heads; kv_head++, head += size) {
        int64_t index = job->slots[token] * cache->slot_stride + kv_head * cache->head_stride;
        rotate_head(head, &job->rope->key_norm, angles, pairs, size, key);
        store_head(key, cache, cache->keys, index, cache->key_scale);
        store_head(head + cache->kv_heads * size, cache, cache->values, index, cache->value_scale);
    }
}

static void rotate_and_store(const float *qkv, const Rope *rope, const int32_t *positions,
                             const int32_t *slots, int32_t tokens, int32_t heads, const KvCache *cache,
                             float *queries) {
    parallel_for(rotate_and_store_token, &(RopeJob){qkv, rope, positions, slots, heads, cache, queries},
                 tokens);
}
