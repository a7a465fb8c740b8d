// Makes the matrices that `gemm.h` reads: from a checkpoint's rows, and quantized from another.

enum { PANEL = TILE_VECTORS * LANES, WORD_ROW_BYTES = 4 * PANEL, INT4_REFITS = 3, PREFETCH_BYTES = 2048 };

INLINE char *panel_of(const Matrix *matrix, int64_t panel) {
    return (char *)matrix->data + panel * matrix->panel_bytes;
}

// One input's weights for one vector of a panel's outputs. INT8 weights are not yet scaled.
INLINE Floats load_weights(Format format, const char *panel, int input, int vector) {
    if (format != BFLOAT16)
        return load_as(format, panel + ((int64_t)input * PANEL + vector * LANES) * element_bytes(format));
    Words pairs = load_words(panel + (int64_t)(input >> 1) * WORD_ROW_BYTES + vector * sizeof(Words));
    return (Floats)(input & 1 ? pairs & 0xFFFF0000 : pairs << 16);
}

typedef struct {
    const void *const *rows;
    Matrix *packed;
} PackJob;

// Four words of each of four rows, from byte `at` on.
INLINE void transpose_quads(const void *const *rows, int64_t at, char *target) {
    typedef uint32_t FourWords __attribute__((vector_size(16)));
    FourWords in[4];
    UNROLLED for (int row = 0; row < 4; row++) memcpy(&in[row], (const char *)rows[row] + at, sizeof in[row]);
    UNROLLED for (int word = 0; word < 4; word++) {
        FourWords out = {in[0][word], in[1][word], in[2][word], in[3][word]};
        memcpy(target + word * WORD_ROW_BYTES, &out, sizeof out);
    }
}

// Rows of `bytes` bytes to columns of `unit`-byte elements, a few cache lines of each row at a time.
INLINE void transpose(const void *const *rows, int count, int64_t bytes, int unit, char *panel) {
    enum { RUN_BYTES = 512 };
    for (int64_t start = 0; start < bytes; start += RUN_BYTES) {
        int64_t end = MIN(start + RUN_BYTES, bytes);
        int row = 0;
        for (; unit == 4 && end % 16 == 0 && row + 4 <= count; row += 4)
            for (int64_t at = start; at < end; at += 16) {
                __builtin_prefetch((const char *)rows[row + at / 16 % 4] + at + RUN_BYTES, 0, 2);
                transpose_quads(rows + row, at, panel + at * PANEL + row * unit);
            }
        for (; row < count; row++) {
            int64_t at = start;
            for (; at + unit <= end; at += unit)
                memcpy(panel + at * PANEL + row * unit, (const char *)rows[row] + at, unit);
            if (at < end) // The last of an odd number of bfloat16 inputs.
                memcpy(panel + at * PANEL + row * unit, (const char *)rows[row] + at, end - at);
        }
    }
}

static void pack_panel(void *context, int64_t panel) {
    const PackJob *job = context;
    const Matrix *matrix = job->packed;
    int count = MIN(PANEL, matrix->outputs - panel * PANEL);
    int64_t bytes = (int64_t)matrix->inputs * element_bytes(matrix->format);
    if (matrix->format == FLOAT16)
        transpose(job->rows + panel * PANEL, count, bytes, 2, panel_of(matrix, panel));
    else
        transpose(job->rows + panel * PANEL, count, bytes, 4, panel_of(matrix, panel));
}

// `packed->data` starts as zeros, which stay as the padding.
static void pack(const void *const *rows, Matrix *packed) {
    parallel_for(pack_panel, &(PackJob){rows, packed}, CEIL_DIV(packed->outputs, PANEL));
}

// The weights of one vector of outputs, whatever their format, with zeros past the last input.
typedef struct {
    const char *panel;
    Format format;
    int vector, inputs;
    Floats scales;
} Column;

INLINE void read_block_as(Format format, const Column *column, int first, Floats *weights) {
    const char *block = column->panel + (int64_t)first * PANEL * element_bytes(format);
    Floats scales = column->scales;
    _Pragma("GCC unroll 2") for (int at = 0; at < INPUT_BLOCK; at++) {
        __builtin_prefetch(block + (at + INPUT_BLOCK) * PANEL * element_bytes(format));
        weights[at] = load_weights(format, block, at, column->vector) * scales;
    }
}

static void read_block(const Column *column, int first, Floats weights[INPUT_BLOCK]) {
    if (first >= column->inputs)
        memset(weights, 0, INPUT_BLOCK * sizeof(Floats));
    else if (column->format == BFLOAT16)
        read_block_as(BFLOAT16, column, first, weights);
    else
        read_block_as(column->format, column, first, weights);
}

static Floats quantize_int8(const Column *column, char *target) {
    Floats weights[INPUT_BLOCK], largest = splat(1e-12f);
    for (int first = 0; first < column->inputs; first += INPUT_BLOCK) {
        read_block(column, first, weights);
        for (int at = 0; at < INPUT_BLOCK; at++)
            largest = maximum(largest, absolute(weights[at]));
    }
    Floats scales = largest / 127;
    for (int first = 0; first < column->inputs; first += INPUT_BLOCK) {
        read_block(column, first, weights);
        for (int at = 0; at < INPUT_BLOCK; at++, target += PANEL) {
            Bytes levels = __builtin_convertvector(nearest_ints(weights[at] / scales), Bytes);
            memcpy(target, &levels, sizeof levels);
        }
    }
    return scales;
}

INLINE Floats int4_levels(Floats weights, Floats reciprocal, Floats zero) {
    return nearest(clamp(multiply_add(weights, reciprocal, zero), 0, 15));
}

INLINE Floats int4_scales(Words parameters) { return (Floats)(parameters & 0xFFFFFF00); }
INLINE Floats int4_zeros(Words parameters) { return to_floats((Ints)(parameters & 0xFF)) * (1.f / 16); }

// A group's scale and zero point: from its range, then by least squares on the levels that those give.
static Words fit_int4(const Floats *weights, int size) {
    Floats low = splat(0), high = splat(0), total = splat(0), count = splat(size);
    for (int at = 0; at < size; at++) {
        low = minimum(low, weights[at]);
        high = maximum(high, weights[at]);
        total += weights[at];
    }
    Floats scale = maximum((high - low) / 15, splat(1e-12f)), zero = -low / scale;
    for (int refit = 0; refit < INT4_REFITS; refit++) {
        Floats reciprocal = 1 / scale, levels = splat(0), squares = splat(0), products = splat(0);
        for (int at = 0; at < size; at++) {
            Floats level = int4_levels(weights[at], reciprocal, zero);
            levels += level;
            squares = multiply_add(level, level, squares);
            products = multiply_add(level, weights[at], products);
        }
        Floats spread = count * squares - levels * levels;
        Floats fitted = (count * products - levels * total) / maximum(spread, splat(1));
        Floats fitted_zero = (levels - total / maximum(fitted, splat(1e-12f))) / count;
        Ints usable = (spread > 0) & (fitted > 1e-12f) & (fitted_zero >= 0) & (fitted_zero <= 15);
        scale = where(usable, fitted, scale);
        zero = where(usable, fitted_zero, zero);
    }
    return ((Words)scale & 0xFFFFFF00) | ((Words)nearest_ints(zero * 16) & 0xFF);
}

static void quantize_int4(const Column *column, int group_size, char *target) {
    Floats weights[group_size];
    for (int first = 0; first < column->inputs; first += group_size) {
        for (int at = 0; at < group_size; at += INPUT_BLOCK)
            read_block(column, first + at, weights + at);
        Words parameters = fit_int4(weights, group_size);
        Floats reciprocal = 1 / int4_scales(parameters), zero = int4_zeros(parameters);
        for (int at = 0; at < group_size / 2; at += 4, target += WORD_ROW_BYTES) {
            Words word = {0};
            UNROLLED for (int nibble = 0; nibble < 8; nibble++) {
                Floats weight = weights[at + nibble / 2 + nibble % 2 * (group_size / 2)];
                word |= ((Words)nearest_ints(int4_levels(weight, reciprocal, zero)) & 15) << 4 * nibble;
            }
            store(target, (Floats)word);
        }
        store(target, (Floats)parameters);
        target += WORD_ROW_BYTES;
    }
}

typedef struct {
    const Matrix *source;
    Matrix *quantized;
} QuantizeJob;

static void quantize_panel(void *context, int64_t panel) {
    const Matrix *source = ((QuantizeJob *)context)->source, *result = ((QuantizeJob *)context)->quantized;
    for (int vector = 0; vector < TILE_VECTORS; vector++) {
        int64_t first_output = panel * PANEL + vector * LANES;
        Floats scales = source->format == INT8 ? load(source->scales + first_output) : splat(1);
        Column column = {panel_of(source, panel), source->format, vector, source->inputs, scales};
        if (result->format == INT8)
            store(result->scales + first_output,
                  quantize_int8(&column, panel_of(result, panel) + vector * LANES));
        else
            quantize_int4(&column, result->group_size, panel_of(result, panel) + vector * sizeof(Words));
    }
}

static void quantize(const Matrix *source, Matrix *quantized) {
    parallel_for(quantize_panel, &(QuantizeJob){source, quantized}, CEIL_DIV(source->outputs, PANEL));
}
