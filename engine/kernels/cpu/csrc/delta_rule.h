// Gated DeltaNet, with one task for each request and key head. `reference/delta_rule.py` has the equations.
//
// Chunks begin at multiples of DELTA_CHUNK in the sequence, wherever a request begins, so a token's result is
// the same bits in a prompt, in a window of drafts and alone. A logged token is not run again: its key, its
// update and its decay are kept beside its inputs.

enum { DELTA_TILE_ROWS = 4 };

// targets = scale * initial + left @ right. `initial` may be NULL, or `targets`.
typedef struct {
    const float *left;
    int row_stride, depth_stride; // Of `left`.
    const float *right, *initial; // Rows of `width`, as `targets` has.
    float scale, *targets;
    int rows, depth, width;
} Product;

INLINE void product_tile(const Product product, int first_row, int first, bool whole) {
    int width = product.width;
    Floats sums[DELTA_TILE_ROWS][TILE_VECTORS];
    const float *left[DELTA_TILE_ROWS];
    UNROLLED for (int row = 0; row < DELTA_TILE_ROWS; row++) {
        int held = MIN(first_row + row, product.rows - 1);
        left[row] = product.left + held * product.row_stride;
        UNROLLED for (int vector = 0; vector < TILE_VECTORS; vector++) {
            int at = first + vector * LANES;
            sums[row][vector] = splat(0);
            if (product.initial)
                sums[row][vector] =
                    product.scale * load_within(FLOAT32, product.initial + held * width, at, width);
        }
    }
    const float *right = product.right + first;
    for (int64_t step = 0, at = 0; step < product.depth; step++, at += product.depth_stride, right += width) {
        UNROLLED for (int vector = 0; vector < TILE_VECTORS; vector++) {
            Floats values = whole ? load(right + vector * LANES)
                                  : load_within(FLOAT32, right, vector * LANES, width - first);
            UNROLLED for (int row = 0; row < DELTA_TILE_ROWS; row++) sums[row][vector] =
                multiply_add(splat(left[row][at]), values, sums[row][vector]);
        }
    }
    UNROLLED for (int row = 0; row < DELTA_TILE_ROWS; row++) {
        UNROLLED for (int vector = 0; vector < TILE_VECTORS; vector++) {
            if (first_row + row < product.rows)
                store_within(FLOAT32, product.targets + (first_row + row) * width, first + vector * LANES,
                             width, sums[row][vector]);
        }
    }
}

static void multiply_small(const Product product) {
    for (int first = 0; first < product.width; first += PANEL)
        for (int row = 0; row < product.rows; row += DELTA_TILE_ROWS) {
            if (first + PANEL <= product.width)
                product_tile(product, row, first, true);
            else
                product_tile(product, row, first, false);
        }
}

static float dot_product(const float *left, const float *right, int size) {
    Floats sums = splat(0);
    for (int at = 0; at < size; at += LANES)
        sums =
            multiply_add(load_within(FLOAT32, left, at, size), load_within(FLOAT32, right, at, size), sums);
    return sum_lanes(sums);
}

// target = scale * target + the sum of weights[row] * rows[row].
static void add_weighted(float *target, float scale, const float *weights, const float *rows, int count,
                         int size) {
    for (int at = 0; at < size; at += LANES) {
        Floats sum = scale * load_within(FLOAT32, target, at, size);
        for (int row = 0; row < count; row++)
            sum = multiply_add(splat(weights[row]), load_within(FLOAT32, rows + row * size, at, size), sum);
        store_within(FLOAT32, target, at, size, sum);
    }
}

typedef struct {
    const float *projected, *gates;
    DeltaParams params;
    LayerState cache;
    const StateRequest *requests;
    float *outputs;
    atomic_bool failed;
} DeltaJob;

// One request, as the task of one key head sees it.
typedef struct {
    const DeltaJob *job;
    StateRequest request;
    int channels, key_channels; // Of the convolution.
    // The chunk has `count` tokens from position `first`. The leading `logged` ran in earlier passes.
    int first, count, logged;
    // By row of the chunk. The new tokens' queries follow the keys, so that one pass over the state serves
    // both.
    float *keys, *queries, *updates, *recalled;
    float key_scores[DELTA_CHUNK][DELTA_CHUNK], query_scores[DELTA_CHUNK][DELTA_CHUNK];
} DeltaTask;

INLINE int64_t token_at(const DeltaTask *task, int position) {
    return task->request.first_token + position - task->request.start;
}

INLINE const float *projected_at(const DeltaTask *task, int position) {
    const DeltaParams *params = &task->job->params;
    int width = task->channels + params->value_heads * params->value_size;
    return task->job->projected + token_at(task, position) * width;
}

INLINE const float *gates_at(const DeltaTask *task, int position) {
    return task->job->gates + token_at(task, position) * 2 * task->job->params.value_heads;
}

INLINE char *log_at(const DeltaTask *task, int position, int column) {
    const LayerState *cache = &task->job->cache;
    int64_t row = (int64_t)task->request.slot * cache->log_rows + position % cache->log_rows;
    return (char *)cache->log + (row * cache->log_width + column) * element_bytes(cache->format);
}

// A position's keys, then its updates, then its decays.
INLINE float *terms_at(const DeltaTask *task, int position) {
    const DeltaJob *job = task->job;
    int64_t row = (int64_t)task->request.slot * job->cache.log_rows + position % job->cache.log_rows;
    return job->cache.terms + row * (task->channels - task->key_channels + job->params.value_heads);
}

// Reads a logged row's term into `values`, or keeps a new row's if a later pass may need it.
INLINE void exchange_term(const DeltaTask *task, int row, int column, float *values, int size) {
    float *term = terms_at(task, task->first + row) + column;
    if (row < task->logged)
        memcpy(values, term, size * sizeof(float));
    else if (task->first + row >= task->request.next_checkpoint)
        memcpy(term, values, size * sizeof(float));
}

// `size` channels from `column` on, convolved and activated, for the chunk's new rows.
static void convolve(const DeltaTask *task, int column, int size, float *rows) {
    int taps = task->job->params.conv_taps;
    for (int row = task->logged; row < task->count; row++) {
        float *sums = memset(rows + row * size, 0, size * sizeof(float));
        for (int tap = 0, position = task->first + row - (taps - 1); tap < taps; tap++, position++) {
            if (position < 0)
                continue;
            bool is_new = position >= task->request.start;
            const void *inputs =
                is_new ? projected_at(task, position) + column : (void *)log_at(task, position, column);
            Format format = is_new ? FLOAT32 : (Format)task->job->cache.format;
            const float *weights = task->job->params.conv + tap * task->channels + column;
            for (int at = 0; at < size; at += LANES) {
                Floats input = load_within(format, inputs, at, size),
                       sum = load_within(FLOAT32, sums, at, size);
                store_within(FLOAT32, sums, at, size,
                             multiply_add(load_within(FLOAT32, weights, at, size), input, sum));
            }
        }
        for (int at = 0; at < size; at += LANES) {
            Floats sum = load_within(FLOAT32, sums, at, size);
            store_within(FLOAT32, sums, at, size, sum / (1 + exponential(-sum)));
        }
    }
}

static void set_length(float *values, int size, float length) {
    add_weighted(values, length / sqrtf(dot_product(values, values, size) + 1e-6f), NULL, NULL, 0, size);
}

// What the value heads of one key head share.
static void prepare_keys(DeltaTask *task, int key_head) {
    int size = task->job->params.key_size;
    task->queries = task->keys + (task->count - task->logged) * size;
    convolve(task, key_head * size, size, task->queries);
    convolve(task, task->key_channels + key_head * size, size, task->keys);
    for (int row = 0; row < task->count; row++) {
        float *key = task->keys + row * size, *query = task->queries + row * size;
        if (row >= task->logged) {
            set_length(key, size, 1);
            set_length(query, size, 1 / sqrtf(size));
            for (int seen = 0; seen <= row; seen++) {
                task->key_scores[row][seen] = dot_product(key, task->keys + seen * size, size);
                task->query_scores[row][seen] = dot_product(query, task->keys + seen * size, size);
            }
        }
        exchange_term(task, row, key_head * size, key, size);
    }
}

static void write_output(const DeltaTask *task, int position, int head, float *mixed) {
    const DeltaParams *params = &task->job->params;
    int size = params->value_size;
    const float *gates = projected_at(task, position) + task->channels + head * size;
    float *output = task->job->outputs + (token_at(task, position) * params->value_heads + head) * size;
    normalize(mixed, &params->norm, size, mixed);
    for (int at = 0; at < size; at += LANES) {
        Floats gate = load_within(FLOAT32, gates, at, size);
        store_within(FLOAT32, output, at, size,
                     gate / (1 + exponential(-gate)) * load_within(FLOAT32, mixed, at, size));
    }
}

static float decay_of(const DeltaTask *task, int row, int head) {
    const DeltaParams *params = &task->job->params;
    float decay = 0;
    if (row >= task->logged) {
        float step =
            gates_at(task, task->first + row)[params->value_heads + head] + params->step_biases[head];
        decay = expf(-params->decay_rates[head] * (MAX(step, 0) + log1pf(expf(-fabsf(step)))));
    }
    exchange_term(task, row, task->channels - task->key_channels + head, &decay, 1);
    return decay;
}

// Arithmetic on subnormal floats would be slow.
INLINE float decayed(float share, float decay) { return share * decay < 1e-18f ? 0 : share * decay; }

// One value head's chunk, from `state`. The state after it goes to `next`, unless that is NULL.
static void run_chunk(const DeltaTask *task, int head, const float *state, float *next) {
    const DeltaParams *params = &task->job->params;
    int depth = params->key_size, size = params->value_size, count = task->count, logged = task->logged;
    convolve(task, 2 * task->key_channels + head * size, size, task->updates);
    multiply_small((Product){task->keys + logged * depth, depth, 1, state, NULL, 0,
                             task->recalled + logged * size, 2 * (count - logged), depth, size});
    // How much is left of each update so far, and of `state`.
    float left[DELTA_CHUNK], kept = 1, weights[DELTA_CHUNK];
    for (int row = 0; row < count; row++) {
        float decay = decay_of(task, row, head), *update = task->updates + row * size;
        kept = decayed(kept, decay);
        for (int earlier = 0; earlier < row; earlier++)
            left[earlier] = decayed(left[earlier], decay);
        left[row] = 1;
        if (row >= logged) {
            float *recalled = task->recalled + row * size, *mixed = recalled + (count - logged) * size;
            float strength = 1 / (1 + expf(-gates_at(task, task->first + row)[head]));
            for (int earlier = 0; earlier < row; earlier++)
                weights[earlier] = left[earlier] * task->key_scores[row][earlier];
            add_weighted(recalled, kept, weights, task->updates, row, size);
            add_weighted(update, strength, &(float){-strength}, recalled, 1, size);
            for (int seen = 0; seen <= row; seen++)
                weights[seen] = left[seen] * task->query_scores[row][seen];
            add_weighted(mixed, kept, weights, task->updates, row + 1, size);
            write_output(task, task->first + row, head, mixed);
        }
        exchange_term(task, row, task->key_channels + head * size, update, size);
    }
    if (!next)
        return;
    for (int row = 0; row < count; row++)
        add_weighted(task->updates + row * size, left[row], NULL, NULL, 0, size);
    multiply_small((Product){task->keys, 1, depth, task->updates, state, kept, next, depth, count, size});
}

static void log_columns(const DeltaTask *task, int position, int column, int size) {
    const float *values = projected_at(task, position) + column;
    char *target = log_at(task, position, column);
    for (int at = 0; at < size; at += LANES)
        store_within(task->job->cache.format, target, at, size, load_within(FLOAT32, values, at, size));
}

// What later convolutions need. A task writes the very columns that it reads, and no other task reads those.
static void log_inputs(const DeltaTask *task, int key_head) {
    const DeltaParams *params = &task->job->params;
    int size = params->key_size, values = params->value_heads / params->key_heads * params->value_size;
    int first = MAX(task->request.start, task->request.next_checkpoint - (params->conv_taps - 1));
    for (int position = first; position < task->request.end; position++) {
        log_columns(task, position, key_head * size, size);
        log_columns(task, position, task->key_channels + key_head * size, size);
        log_columns(task, position, 2 * task->key_channels + key_head * values, values);
    }
}

static void delta_rule_task(void *context, int64_t index) {
    DeltaJob *job = context;
    const DeltaParams *params = &job->params;
    const StateRequest request = job->requests[index / params->key_heads];
    if (request.start == request.end)
        return;
    int key_head = index % params->key_heads, group = params->value_heads / params->key_heads;
    int depth = params->key_size, size = params->value_size, area = depth * size;
    float *states =
        job->cache.states + ((int64_t)request.slot * params->value_heads + key_head * group) * area;
    // States past the next checkpoint may yet be rolled back, so they are not kept.
    bool passes = request.end > request.next_checkpoint + DELTA_CHUNK;
    float *memory = allocate((DELTA_CHUNK * (2 * depth + 3 * size) + passes * group * area) * sizeof(float));
    if (!memory) {
        job->failed = true;
        return;
    }
    DeltaTask task = {
        .job = job, .request = request, .key_channels = params->key_heads * depth, .keys = memory};
    task.channels = 2 * task.key_channels + params->value_heads * size;
    task.updates = task.keys + 2 * DELTA_CHUNK * depth, task.recalled = task.updates + DELTA_CHUNK * size;
    float *passing = task.recalled + 2 * DELTA_CHUNK * size;
    if (!request.checkpoint)
        memset(states, 0, group * area * sizeof(float));
    for (int at = 0; at < area; at += 64 / sizeof(float)) // The product reads it in strides.
        __builtin_prefetch(states + at, 0, 2);
    for (task.first = request.checkpoint; task.first < request.end; task.first += DELTA_CHUNK) {
        int end = task.first + DELTA_CHUNK;
        task.count = MIN(end, request.end) - task.first;
        task.logged = MIN(MAX(request.start - task.first, 0), task.count);
        prepare_keys(&task, key_head);
        float *next = end <= request.next_checkpoint ? states : end < request.end ? passing : NULL;
        for (int head = 0; head < group; head++)
            run_chunk(&task, key_head * group + head, states + head * area, next ? next + head * area : NULL);
        states = next;
    }
    log_inputs(&task, key_head);
    free(memory);
}

static bool delta_rule(const float *projected, const float *gates, const DeltaParams *params,
                       const LayerState *cache, const StateRequest *requests, int32_t count, float *outputs) {
    DeltaJob job = {projected, gates, *params, *cache, requests, outputs, false};
    parallel_for(delta_rule_task, &job, (int64_t)count * params->key_heads);
    return !job.failed;
}
