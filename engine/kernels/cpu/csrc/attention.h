// Paged attention that reads the KV cache in place, with a running softmax over chunks of keys.
//
// A query is one token and one head. A task is a run of the queries that share a KV head. Chunks start at
// fixed positions, and a key that a query cannot see adds exactly zero, so a query's neighbours never show in
// its result. Only slots that the request has written are read.

enum { CHUNK_KEYS = 64, MAX_TASK_QUERIES = 64, VALUE_VECTORS = 4 };

typedef struct {
    const float *queries;
    float *outputs;
    const KvCache *cache;
    const Batch *batch;
    const AttentionParams *params;
    int heads, sharing, padded_size, task_queries, tasks_per_head;
    atomic_bool failed;
} AttentionJob;

typedef struct {
    float *query, *mixed; // [padded_size] each.
    float best, total;
    int position, newest; // Along its own path, on which it sees no key after `newest`.
    uint64_t skips;
    int64_t offset; // In the job's queries and outputs.
} Query;

// The keys of positions start + [first, end), as byte offsets into the cache. The rest repeat one of those.
typedef struct {
    int start, first, end;
    int64_t offsets[CHUNK_KEYS];
} Chunk;

typedef float Weights[ATTENTION_ROWS][CHUNK_KEYS];

INLINE void prefetch_head(const void *tensor, int64_t offset, int bytes) {
    for (int line = 0; line < bytes; line += 64)
        __builtin_prefetch((const char *)tensor + offset + line, 0, 2);
}

INLINE void score_keys(Format format, int rows, const KvCache *cache, const Query *queries,
                       const Chunk *chunk, const Chunk *next, Weights scores) {
    int size = cache->head_size;
    for (int key = chunk->first & ~3; key < chunk->end; key += 4) {
        Floats sums[ATTENTION_ROWS][4];
        UNROLLED for (int k = 0; k < 4; k++) {
            UNROLLED for (int row = 0; row < rows; row++) sums[row][k] = splat(0);
            if (next) {
                prefetch_head(cache->values, chunk->offsets[key + k], size * element_bytes(format));
                prefetch_head(cache->keys, next->offsets[key + k], size * element_bytes(format));
            }
        }
#define ADD_PRODUCTS(limit)                                                                                  \
    UNROLLED for (int k = 0; k < 4; k++) {                                                                   \
        Floats part = load_within(format, (char *)cache->keys + chunk->offsets[key + k], at, limit);         \
        UNROLLED for (int row = 0; row < rows; row++) sums[row][k] =                                         \
            multiply_add(part, load(queries[row].query + at), sums[row][k]);                                 \
    }
        int at = 0;
        for (; at + LANES <= size; at += LANES)
            ADD_PRODUCTS(INT64_MAX)
        if (at < size)
            ADD_PRODUCTS(size)
#undef ADD_PRODUCTS
        UNROLLED for (int row = 0; row < rows; row++) {
            Quad four = sum_each(sums[row][0], sums[row][1], sums[row][2], sums[row][3]);
            memcpy(&scores[row][key], &four, sizeof four);
        }
    }
}

// Turns a query's scores into weights. Returns the factor by which its earlier sums shrink.
static float weigh_keys(const AttentionParams *params, int start, Query *query, float *scores) {
    Floats best = splat(query->best), total = splat(0);
    for (int key = 0; key < CHUNK_KEYS; key += LANES) {
        Floats values = load(scores + key) * params->scale;
        if (params->softcap)
            values = (1 - 2 / (exponential(values * (2 / params->softcap)) + 1)) * params->softcap;
        Ints distance = query->position - start - key - lane_numbers();
        Ints visible = (distance >= query->position - query->newest) &
                       (distance < (params->window ? params->window : INT32_MAX));
        values = where(visible, values, splat(-INFINITY));
        best = maximum(best, values);
        store(scores + key, values);
    }
    float new_best = largest_lane(best), decay = exponential(splat(query->best - new_best))[0];
    for (int key = 0; key < CHUNK_KEYS; key += LANES) {
        Floats weights = exponential(load(scores + key) - new_best);
        total += weights;
        store(scores + key, weights);
    }
    query->best = new_best;
    query->total = query->total * decay + sum_lanes(total);
    return decay;
}

// Updates `vectors` vectors of each query's sum of values, from element `at` of a head of `size`.
INLINE void mix_values(Format format, int rows, int vectors, int at, int64_t size, const char *values,
                       const Query *queries, const Chunk *chunk, Weights weights, const float *decays) {
    Floats sums[ATTENTION_ROWS][VALUE_VECTORS];
    UNROLLED for (int row = 0; row < rows; row++) UNROLLED for (int v = 0; v < vectors; v++) sums[row][v] =
        load(queries[row].mixed + at + v * LANES) * decays[row];
    for (int key = chunk->first; key < chunk->end; key++)
        UNROLLED for (int v = 0; v < vectors; v++) {
            Floats value = load_within(format, values + chunk->offsets[key], at + v * LANES, size);
            UNROLLED for (int row = 0; row < rows; row++) sums[row][v] =
                multiply_add(value, splat(weights[row][key]), sums[row][v]);
        }
    UNROLLED for (int row = 0; row < rows; row++) UNROLLED for (int v = 0; v < vectors; v++)
        store(queries[row].mixed + at + v * LANES, sums[row][v]);
}

// `next` is the chunk to prefetch, if this one is being read for the first time.
INLINE void attend_rows(Format format, int rows, const AttentionJob *job, Query *queries, const Chunk *chunk,
                        const Chunk *next, Weights weights) {
    float decays[ATTENTION_ROWS];
    score_keys(format, rows, job->cache, queries, chunk, next, weights);
    for (int row = 0; row < rows; row++)
        decays[row] = weigh_keys(job->params, chunk->start, &queries[row], weights[row]);
    int at = 0, size = job->cache->head_size;
    for (; at + VALUE_VECTORS * LANES <= size; at += VALUE_VECTORS * LANES)
        mix_values(format, rows, VALUE_VECTORS, at, INT64_MAX, job->cache->values, queries, chunk, weights,
                   decays);
    for (; at < size; at += LANES)
        mix_values(format, rows, 1, at, size, job->cache->values, queries, chunk, weights, decays);
}

INLINE void attend_chunk(Format format, const AttentionJob *job, Query *queries, int count,
                         const Chunk *chunk, const Chunk *next) {
    Weights weights = {{0}};
    for (int row = 0; row < count; next = NULL)
        if (count - row >= ATTENTION_ROWS) {
            attend_rows(format, ATTENTION_ROWS, job, queries + row, chunk, next, weights);
            row += ATTENTION_ROWS;
        } else if (count - row >= 2) {
            attend_rows(format, 2, job, queries + row, chunk, next, weights);
            row += 2;
        } else {
            attend_rows(format, 1, job, queries + row++, chunk, next, weights);
        }
}

// The keys that some queries of one request see, which are those at positions `oldest` to `newest`.
typedef struct {
    const int32_t *blocks;
    int kv_head, oldest, newest;
    const Query *node; // The token of a tree along whose path the positions count. NULL: they are places.
} Keys;

INLINE int64_t key_offset(const AttentionJob *job, const Keys *keys, int block, int within) {
    const KvCache *cache = job->cache;
    int64_t slot = (int64_t)keys->blocks[block & job->batch->column_mask] * job->batch->block_stride + within;
    return (slot * cache->slot_stride + keys->kv_head * cache->head_stride) * element_bytes(cache->format);
}

// Where the key at `position` of a node's path is stored.
static int place_on_path(const Query *node, int position) {
    int place = position + __builtin_popcountll(node->skips), own = place - position + node->position;
    for (uint64_t rest = node->skips; rest && own - 1 - __builtin_ctzll(rest) >= place; rest &= rest - 1)
        place--;
    return place;
}

static void find_chunk(const AttentionJob *job, const Keys *keys, int start, Chunk *chunk) {
    int block_size = job->batch->block_size;
    chunk->start = start;
    chunk->first = MAX(keys->oldest - start, 0);
    chunk->end = MIN(keys->newest + 1 - start, CHUNK_KEYS);
    int position = MIN(start + chunk->first, keys->newest);
    int place = keys->node ? place_on_path(keys->node, position) : position;
    int block = place / block_size, within = place % block_size;
    uint64_t skips = keys->node ? keys->node->skips : 0;
    int behind = skips ? keys->node->position + __builtin_popcountll(skips) - place : 0;
    for (int key = 0; key < CHUNK_KEYS; key++) {
        chunk->offsets[key] = key_offset(job, keys, block, within);
        if (key < chunk->first || key + 1 >= chunk->end)
            continue;
        do {
            if (++within == block_size) {
                within = 0;
                block++;
            }
        } while (skips && --behind > 0 && behind < 64 && skips >> (behind - 1) & 1);
    }
}

// Runs the chunks from position `from` up to `to`, where both are multiples of CHUNK_KEYS.
static void attend_chunks(const AttentionJob *job, Keys keys, Query *queries, int count, int from, int to) {
    int window = job->params->window;
    keys.oldest = INT32_MAX, keys.newest = 0;
    for (int row = 0; row < count; row++) {
        keys.oldest = MIN(keys.oldest, window ? MAX(queries[row].position + 1 - window, 0) : 0);
        keys.newest = MAX(keys.newest, queries[row].newest);
    }
    int start = MAX(keys.oldest / CHUNK_KEYS * CHUNK_KEYS, from);
    Chunk chunks[2];
    find_chunk(job, &keys, start, &chunks[0]);
    for (int turn = 0; start <= keys.newest && start < to; start += CHUNK_KEYS, turn ^= 1) {
        const Chunk *chunk = &chunks[turn];
        find_chunk(job, &keys, start + CHUNK_KEYS, &chunks[turn ^ 1]);
        if (job->cache->format == FLOAT32)
            attend_chunk(FLOAT32, job, queries, count, chunk, &chunks[turn ^ 1]);
        else if (job->cache->format == BFLOAT16)
            attend_chunk(BFLOAT16, job, queries, count, chunk, &chunks[turn ^ 1]);
        else if (job->cache->format == FLOAT8)
            attend_chunk(FLOAT8, job, queries, count, chunk, &chunks[turn ^ 1]);
        else
            attend_chunk(FLOAT16, job, queries, count, chunk, &chunks[turn ^ 1]);
    }
}

// The queries share the chunks before the first key that any of them skips. From there on each token walks
// its own path, in the chunks that plain decoding of that path would have, and so with the same rounding.
static void attend_request(const AttentionJob *job, int request, int kv_head, Query *queries, int count) {
    const Batch *batch = job->batch;
    int window = job->params->window, last = batch->positions[batch->query_starts[request + 1] - 1];
    int ahead = !job->params->bidirectional ? 0 : window ? window - 1 : INT32_MAX, fork = INT32_MAX;
    for (Query *query = queries; query < queries + count; query++) {
        int place = query->position + (query->skips ? __builtin_popcountll(query->skips) : 0);
        query->newest = query->position + MIN(ahead, last - place);
        if (query->skips)
            fork = MIN(fork, (place - 64 + __builtin_clzll(query->skips)) / CHUNK_KEYS * CHUNK_KEYS);
    }
    Keys keys = {.blocks =
                     batch->block_table + (int64_t)batch->request_indices[request] * batch->table_stride,
                 .kv_head = kv_head};
    attend_chunks(job, keys, queries, count, 0, fork);
    for (int row = 0, end = 0; fork < INT32_MAX && row < count; row = end) {
        keys.node = &queries[row];
        // Tokens that skip nothing all lie on one path.
        while (end < count && queries[end].skips == keys.node->skips &&
               (!keys.node->skips || queries[end].position == keys.node->position))
            end++;
        attend_chunks(job, keys, queries + row, end - row, fork, INT32_MAX);
    }
}

// Query `number` of a KV head, with `scratch` as its two vectors, which are zero.
static Query begin_query(const AttentionJob *job, int kv_head, int number, float *scratch) {
    int token = number / job->sharing, head = kv_head * job->sharing + number % job->sharing;
    int64_t offset = ((int64_t)token * job->heads + head) * job->cache->head_size;
    memcpy(scratch, job->queries + offset, job->cache->head_size * sizeof(float));
    // A sink is one more key, whose value is zero. With none, -inf as the best score would give NaN.
    const float *sinks = job->params->sinks;
    float best = sinks ? MAX(sinks[head], -1e30f) : -1e30f;
    uint64_t skips = job->batch->skips ? job->batch->skips[token] : 0;
    return (Query){.query = scratch,
                   .mixed = scratch + job->padded_size,
                   .best = best,
                   .total = sinks ? 1 : 0,
                   .position = job->batch->positions[token] - __builtin_popcountll(skips),
                   .skips = skips,
                   .offset = offset};
}

static void attention_task(void *context, int64_t task) {
    AttentionJob *job = context;
    const int32_t *starts = job->batch->query_starts;
    int kv_head = task / job->tasks_per_head, first = task % job->tasks_per_head * job->task_queries;
    int count = MIN(job->task_queries, starts[job->batch->requests] * job->sharing - first);
    size_t bytes = (size_t)count * 2 * job->padded_size * sizeof(float);
    float *scratch = allocate(bytes);
    if (!scratch) {
        job->failed = true;
        return;
    }
    memset(scratch, 0, bytes);
    Query queries[MAX_TASK_QUERIES];
    for (int row = 0; row < count; row++)
        queries[row] = begin_query(job, kv_head, first + row, scratch + row * 2 * job->padded_size);
    for (int request = 0, row = 0; row < count; request++) {
        int end = MIN(starts[request + 1] * job->sharing - first, count);
        if (end > row) {
            attend_request(job, request, kv_head, queries + row, end - row);
            row = end;
        }
    }
    for (int row = 0; row < count; row++)
        for (int at = 0; at < job->cache->head_size; at++)
            job->outputs[queries[row].offset + at] =
                queries[row].mixed[at] / (queries[row].total / job->cache->value_scale);
    free(scratch);
}

static bool attend(const float *queries, int32_t heads, const KvCache *cache, const Batch *batch,
                   const AttentionParams *params, float *outputs) {
    int tokens = batch->query_starts[batch->requests], sharing = heads / cache->kv_heads;
    size_t token_size = (size_t)heads * cache->head_size;
    memset(outputs + tokens * token_size, 0, (batch->tokens - tokens) * token_size * sizeof(float));
    // Large tasks read the cache least often, but every thread needs one.
    int task_queries = CEIL_DIV(tokens * sharing, CEIL_DIV(thread_count(), cache->kv_heads));
    task_queries = MAX(MIN(task_queries, MAX_TASK_QUERIES), 1);
    AttentionParams scaled = *params;
    scaled.scale *= cache->key_scale;
    params = &scaled;
    AttentionJob job = {
        queries,      outputs,
        cache,        batch,
        params,       heads,
        sharing,      ROUND_UP(cache->head_size, LANES),
        task_queries, CEIL_DIV(tokens * sharing, task_queries),
        false,
    };
    parallel_for(attention_task, &job, (int64_t)cache->kv_heads * job.tasks_per_head);
    return !job.failed;
}
