// Tokens times a packed matrix. A tile is a few tokens by one panel, with its sums in registers.
//
// Each output is one chain of multiply-adds in the order of the inputs, so no tile's shape shows in a result.
// The inputs are first copied into the order in which a tile reads them: [input block][token][inputs].

enum {
    // Taking a task interrupts the stream of weights.
    TASK_BYTES = 256 << 10,
    // The inputs of one pass over the weights are to stay in the last-level cache.
    PASS_TOKENS = 96,
};

typedef enum { FLOAT_INPUTS, BFLOAT16_INPUTS, INT8_INPUTS } InputKind;

// What follows each group of int8 inputs.
typedef struct {
    float scale, sum;
} GroupTail;

typedef struct {
    const Matrix *matrix;
    const float *inputs;
    float *outputs;
    char *staged;
    InputKind kind;
    int tokens, tiles, panels, task_panels;
    int block_size, blocks, block_bytes;
} GemmJob;

typedef Floats Sums[TILE_ROWS][TILE_VECTORS];

// With one row the hardware runs far enough ahead on its own, and is measurably faster left alone.
INLINE void prefetch_ahead(int rows, const char *weights, int bytes) {
    if (rows == 1)
        return;
    UNROLLED for (int line = 0; line < bytes; line += 64) __builtin_prefetch(weights + PREFETCH_BYTES + line);
}

// Tiles are as even as they can be: a tile of one token would wait for its own sums.
INLINE int first_token(const GemmJob *job, int tile) { return job->tokens * tile / job->tiles; }

INLINE void stage_int8(const float *inputs, int first, int size, int group_size, char *target) {
    Floats largest = splat(1e-30f), sums = splat(0), poison = splat(0);
    for (int at = 0; at < group_size; at += LANES) {
        Floats values = load_within(FLOAT32, inputs, first + at, size);
        largest = maximum(largest, absolute(values));
        poison += values * 0; // NaN, if an input is not finite.
    }
    float scale = largest_lane(largest) / 127, reciprocal = 1 / scale;
    for (int at = 0; at < group_size; at += LANES) {
        Floats levels = nearest(load_within(FLOAT32, inputs, first + at, size) * reciprocal);
        Bytes bytes = __builtin_convertvector(nearest_ints(levels), Bytes);
        memcpy(target + at, &bytes, sizeof bytes);
        sums += levels;
    }
    memcpy(target + group_size, &(GroupTail){scale, scale * sum_lanes(sums + poison)}, sizeof(GroupTail));
}

static void stage_tile(void *context, int64_t tile) {
    const GemmJob *job = context;
    int first = first_token(job, tile), rows = first_token(job, tile + 1) - first, size = job->matrix->inputs;
    char *target = job->staged + (int64_t)first * job->blocks * job->block_bytes;
    for (int start = 0; start < size; start += job->block_size)
        for (int row = 0; row < rows; row++, target += job->block_bytes) {
            const float *inputs = job->inputs + (int64_t)(first + row) * size;
            if (job->kind == INT8_INPUTS) {
                stage_int8(inputs, start, size, job->block_size, target);
                continue;
            }
            UNROLLED for (int at = 0; at < INPUT_BLOCK; at += LANES) {
                Floats values = load_within(FLOAT32, inputs, start + at, size);
                if (job->kind == FLOAT_INPUTS)
                    store_within(FLOAT32, target, at, INPUT_BLOCK, values);
                else
                    store_within(BFLOAT16, target, at, INPUT_BLOCK, values);
            }
        }
}

INLINE void multiply_floats(Format format, int rows, int blocks, const char *weights, const char *staged,
                            Sums sums) {
    const float *inputs = (const float *)staged;
    const int pair_bytes = 2 * PANEL * element_bytes(format);
    for (int block = 0; block < blocks; block++, inputs += (rows - 1) * INPUT_BLOCK)
        _Pragma("GCC unroll 1") for (int pair = 0; pair < INPUT_BLOCK / 2; pair++, weights += pair_bytes) {
            prefetch_ahead(rows, weights, pair_bytes);
            UNROLLED for (int input = 0; input < 2; input++, inputs++) {
                Floats column[TILE_VECTORS];
                UNROLLED for (int v = 0; v < TILE_VECTORS; v++) column[v] =
                    load_weights(format, weights, input, v);
                UNROLLED for (int row = 0; row < rows; row++) {
                    Floats value = splat(inputs[row * INPUT_BLOCK]);
                    UNROLLED for (int v = 0; v < TILE_VECTORS; v++) sums[row][v] =
                        multiply_add(column[v], value, sums[row][v]);
                }
            }
        }
}

#if defined(HAS_BFLOAT16_DOT)
INLINE void multiply_bfloat16(int rows, int blocks, const char *weights, const char *inputs, Sums sums) {
    for (int block = 0; block < blocks; block++, inputs += (rows - 1) * INPUT_BLOCK * 2)
        _Pragma("GCC unroll 2") for (int pair = 0; pair < INPUT_BLOCK / 2; pair++, inputs += 4) {
            prefetch_ahead(rows, weights, WORD_ROW_BYTES);
            UNROLLED for (int row = 0; row < rows; row++) UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
                sums[row][v] = add_bfloat16_dots(sums[row][v], load_words(weights + v * sizeof(Words)),
                                                 load_int32(inputs + row * INPUT_BLOCK * 2));
            weights += WORD_ROW_BYTES;
        }
}
#endif

typedef Ints Dots[INT4_TILE_ROWS][TILE_VECTORS];

// Adds 32 inputs of a group: 16 of its first half in the low nibbles, and 16 of its second in the high.
INLINE void add_int4_block(int rows, int group_size, const char *weights, const char *inputs, Dots dots) {
    Dots partial;
    UNROLLED for (int row = 0; row < rows; row++) UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
        partial[row][v] = begin_dots(dots[row][v]);
    UNROLLED for (int word = 0; word < 4; word++, weights += WORD_ROW_BYTES, inputs += 4) {
        prefetch_ahead(rows, weights, WORD_ROW_BYTES);
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
            Words both = load_words(weights + v * sizeof(Words));
            Words low = both & 0x0F0F0F0F, high = both >> 4 & 0x0F0F0F0F;
            UNROLLED for (int row = 0; row < rows; row++) {
                const char *own = inputs + row * (group_size + sizeof(GroupTail));
                partial[row][v] = add_dots(partial[row][v], low, load_int32(own));
                partial[row][v] = add_dots(partial[row][v], high, load_int32(own + group_size / 2));
            }
        }
    }
    UNROLLED for (int row = 0; row < rows; row++) UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
        dots[row][v] = end_dots(dots[row][v], partial[row][v]);
}

// A group adds scale * (input scale * levels . inputs - zero point * the inputs' sum).
INLINE void multiply_int4(int rows, int groups, int group_size, const char *weights, const char *inputs,
                          Sums sums) {
    for (int group = 0; group < groups; group++, weights += WORD_ROW_BYTES) {
        Dots dots;
        UNROLLED for (int row = 0; row < rows; row++) UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
            dots[row][v] = (Ints){0};
        for (int at = 0; at < group_size / 2; at += INPUT_BLOCK / 2, weights += 4 * WORD_ROW_BYTES)
            add_int4_block(rows, group_size, weights, inputs + at, dots);
        prefetch_ahead(rows, weights, WORD_ROW_BYTES);
        UNROLLED for (int row = 0; row < rows; row++, inputs += group_size + sizeof(GroupTail)) {
            const GroupTail *tail = (const GroupTail *)(inputs + group_size);
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
                Words parameters = load_words(weights + v * sizeof(Words));
                Floats offset = int4_zeros(parameters) * tail->sum;
                Floats unscaled = multiply_add(to_floats(dots[row][v]), splat(tail->scale), -offset);
                sums[row][v] = multiply_add(unscaled, int4_scales(parameters), sums[row][v]);
            }
        }
    }
}

// `rows` is a constant wherever this is inlined, which lets the sums live in registers.
INLINE void multiply_rows(const GemmJob *job, Format format, int rows, int blocks, const char *weights,
                          const char *staged, Sums result) {
    Sums sums;
    UNROLLED for (int row = 0; row < rows; row++) UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
        sums[row][v] = result[row][v];
    if (format == INT4) {
        if (rows <= INT4_TILE_ROWS)
            multiply_int4(rows, blocks, job->block_size, weights, staged, sums);
#if defined(HAS_BFLOAT16_DOT)
    } else if (job->kind == BFLOAT16_INPUTS) {
        multiply_bfloat16(rows, blocks, weights, staged, sums);
#endif
    } else if (format == BFLOAT16) {
        multiply_floats(BFLOAT16, rows, blocks, weights, staged, sums);
    } else if (format == FLOAT16) {
        multiply_floats(FLOAT16, rows, blocks, weights, staged, sums);
    } else if (format == INT8) {
        multiply_floats(INT8, rows, blocks, weights, staged, sums);
    } else {
        multiply_floats(FLOAT32, rows, blocks, weights, staged, sums);
    }
    UNROLLED for (int row = 0; row < rows; row++) UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
        result[row][v] = sums[row][v];
}

// Adds `blocks` blocks of inputs, from `first_block` on, to a tile's sums. `weights` starts at that block.
static void multiply_tile(const GemmJob *job, int tile, Format format, int first_block, int blocks,
                          const char *weights, Sums sums) {
    int first = first_token(job, tile), rows = first_token(job, tile + 1) - first;
    const char *staged = job->staged + ((int64_t)first * job->blocks + first_block * rows) * job->block_bytes;
    if (first_block == 0)
        memset(sums, 0, rows * sizeof sums[0]);
#define CASE(count)                                                                                          \
    case count:                                                                                              \
        multiply_rows(job, format, MIN(count, TILE_ROWS), blocks, weights, staged, sums);                    \
        break
    if (rows > TILE_ROWS)
        __builtin_unreachable();
    switch (rows) {
        CASE(1);
        CASE(2);
        CASE(3);
        CASE(4);
        CASE(5);
        CASE(6);
        CASE(7);
        CASE(8);
        CASE(9);
        CASE(10);
        CASE(11);
        CASE(12);
    }
#undef CASE
}

static void store_tile(const GemmJob *job, int64_t panel, int tile, Sums sums) {
    const Matrix *matrix = job->matrix;
    int first = first_token(job, tile), rows = first_token(job, tile + 1) - first;
    for (int row = 0; row < rows; row++)
        for (int v = 0; v < TILE_VECTORS; v++) {
            int64_t at = panel * PANEL + v * LANES;
            Floats values = matrix->scales ? sums[row][v] * load(matrix->scales + at) : sums[row][v];
            if (matrix->bias)
                values += load_within(FLOAT32, matrix->bias, at, matrix->outputs);
            float *outputs = job->outputs + (int64_t)(first + row) * matrix->outputs;
            store_within(FLOAT32, outputs, at, matrix->outputs, values);
        }
}

// 4-bit weights and float inputs. Weights are widened once for all tiles, into a buffer that stays in the
// cache.
static void multiply_widened_panel(const GemmJob *job, int64_t panel) {
    enum { BLOCKS = MAX_GROUP_SIZE / INPUT_BLOCK };
    Floats widened[MAX_GROUP_SIZE * TILE_VECTORS];
    Sums sums[CEIL_DIV(PASS_TOKENS, TILE_ROWS)];
    const Matrix *matrix = job->matrix;
    for (int first = 0; first < job->blocks; first += BLOCKS) {
        int blocks = MIN(BLOCKS, job->blocks - first);
        int count = ROUND_UP(blocks * INPUT_BLOCK, matrix->group_size);
        widen_inputs(matrix, panel_of(matrix, panel), first * INPUT_BLOCK, count, (float *)widened);
        for (int tile = 0; tile < job->tiles; tile++)
            multiply_tile(job, tile, FLOAT32, first, blocks, (const char *)widened, sums[tile]);
    }
    for (int tile = 0; tile < job->tiles; tile++)
        store_tile(job, panel, tile, sums[tile]);
}

static void multiply_panel(const GemmJob *job, int64_t panel) {
    const Matrix *matrix = job->matrix;
    if (matrix->format >= INT4 && job->kind == FLOAT_INPUTS) {
        multiply_widened_panel(job, panel);
        return;
    }
    for (int tile = 0; tile < job->tiles; tile++) {
        Sums sums;
        multiply_tile(job, tile, matrix->format, 0, job->blocks, panel_of(matrix, panel), sums);
        store_tile(job, panel, tile, sums);
    }
}

static void multiply_panels(void *context, int64_t task) {
    const GemmJob *job = context;
    for (int64_t panel = task * job->task_panels; panel < MIN((task + 1) * job->task_panels, job->panels);
         panel++)
        multiply_panel(job, panel);
}

static bool gemm(const Matrix *matrix, const float *inputs, int32_t tokens, float *outputs) {
    GemmJob job = {matrix, .kind = FLOAT_INPUTS, .block_size = INPUT_BLOCK, .block_bytes = 4 * INPUT_BLOCK};
    if (matrix->format == INT4 && matrix->round_inputs) {
        job.kind = INT8_INPUTS;
        job.block_size = matrix->group_size;
        job.block_bytes = matrix->group_size + sizeof(GroupTail);
    }
#if defined(HAS_BFLOAT16_DOT)
    if (matrix->format == BFLOAT16 && matrix->round_inputs) {
        job.kind = BFLOAT16_INPUTS;
        job.block_bytes = 2 * INPUT_BLOCK;
    }
#endif
    job.blocks = CEIL_DIV(matrix->inputs, job.block_size);
    job.panels = CEIL_DIV(matrix->outputs, PANEL);
    job.task_panels = MAX(MIN(TASK_BYTES / matrix->panel_bytes, job.panels / (8 * thread_count())), 1);
    job.staged = allocate((size_t)MIN(tokens, PASS_TOKENS) * job.blocks * job.block_bytes);
    if (!job.staged)
        return false;
    int passes = CEIL_DIV(tokens, PASS_TOKENS),
        tile_rows = job.kind == INT8_INPUTS ? INT4_TILE_ROWS : TILE_ROWS;
    for (int64_t pass = 0; pass < passes; pass++) {
        int64_t first = tokens * pass / passes;
        job.tokens = tokens * (pass + 1) / passes - first;
        job.tiles = CEIL_DIV(job.tokens, tile_rows);
        job.inputs = inputs + first * matrix->inputs;
        job.outputs = outputs + first * matrix->outputs;
        parallel_for(stage_tile, &job, job.tiles);
        parallel_for(multiply_panels, &job, CEIL_DIV(job.panels, job.task_panels));
    }
    free(job.staged);
    return true;
}
