// Widens 4-bit weights to float32, exactly, a few groups of one panel at a time.

INLINE int64_t group_bytes(Format format, int group_size) {
    return PANEL * (group_size / 2 + (format == INT4 ? 4 : format == NVFP4 ? 2 : 1));
}

// FP4 scales from their bytes: a power of two for MXFP4, and E4M3 for NVFP4.
INLINE Floats fp4_scales(Format format, const char *source) {
    Words bytes = (Words)load_int8(source);
    if (format == MXFP4)
        return (Floats)((bytes & 0xFF) << 23);
    return (Floats)((bytes & 0x7F) << 20 | (bytes & 0x80) << 24) * 0x1p120f;
}

// One vector of outputs, to rows of `target`, which is [group_size][PANEL].
INLINE void widen_group(Format format, int group_size, const char *group, int vector, float *target) {
    const char *parameters = group + group_size / 8 * WORD_ROW_BYTES;
    Floats scales[2], offset = splat(0);
    if (format == INT4) {
        Words words = load_words(parameters + vector * sizeof(Words));
        scales[0] = scales[1] = int4_scales(words);
        offset = -int4_zeros(words) * scales[0];
    } else {
        scales[0] = fp4_scales(format, parameters + vector * LANES);
        scales[1] = format == NVFP4 ? fp4_scales(format, parameters + PANEL + vector * LANES) : scales[0];
    }
    const char *source = group + vector * sizeof(Words);
    float *halves[] = {target + vector * LANES, target + vector * LANES + group_size / 2 * PANEL};
    for (int at = 0; at < group_size / 2; at += 4, source += WORD_ROW_BYTES) {
        __builtin_prefetch(source + PREFETCH_BYTES);
        Words word = load_words(source);
        UNROLLED for (int nibble = 0; nibble < 8; nibble++) {
            Words codes = word >> 4 * nibble;
            Floats scale = scales[nibble % 2];
            store(halves[nibble % 2] + (at + nibble / 2) * PANEL,
                  format == INT4 ? multiply_add(from_uint4(codes), scale, offset) : from_e2m1(codes) * scale);
        }
    }
}

// `count` inputs from `first` on, both in whole groups, to [count][PANEL].
static void widen_inputs(const Matrix *matrix, const char *panel, int first, int count, float *target) {
    int size = matrix->group_size;
    int64_t stride = group_bytes(matrix->format, size);
    const char *group = panel + first / size * stride;
    for (int at = 0; at < count; at += size, group += stride)
        for (int vector = 0; vector < TILE_VECTORS; vector++)
            if (matrix->format == INT4)
                widen_group(INT4, size, group, vector, target + at * PANEL);
            else if (matrix->format == MXFP4)
                widen_group(MXFP4, INPUT_BLOCK, group, vector, target + at * PANEL);
            else
                widen_group(NVFP4, INPUT_BLOCK, group, vector, target + at * PANEL);
}
