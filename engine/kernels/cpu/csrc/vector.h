// Loads, stores and arithmetic that every instruction set shares.

INLINE Floats load(const void *source) {
    Floats values;
    memcpy(&values, source, sizeof values);
    return values;
}

INLINE Words load_words(const void *source) { return (Words)load(source); }
INLINE void store(void *target, Floats values) { memcpy(target, &values, sizeof values); }
INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }
INLINE Floats absolute(Floats values) { return (Floats)((Words)values & 0x7FFFFFFF); }
INLINE Floats where(Ints first, Floats a, Floats b) {
    return (Floats)((first & (Ints)a) | (~first & (Ints)b));
}
INLINE Floats clamp(Floats values, float low, float high) {
    return minimum(maximum(values, splat(low)), splat(high));
}
INLINE size_t element_bytes(Format format) {
    return format == FLOAT32 ? 4 : format == INT8 || format == FLOAT8 ? 1 : 2;
}

INLINE int32_t load_int32(const void *source) {
    int32_t value;
    memcpy(&value, source, sizeof value);
    return value;
}

INLINE Ints lane_numbers(void) {
    static const int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (Ints)load(numbers);
}

// To the nearest integer, for values below 2^22.
INLINE Floats nearest(Floats values) { return values + 0x1.8p23f - 0x1.8p23f; }

// The same, as integers. Even NaN gives some integer, which a conversion would leave undefined.
INLINE Ints nearest_ints(Floats values) { return (Ints)((Words)(values + 0x1.8p23f) - 0x4B400000); }

INLINE Halves to_bfloat16(Floats values) {
    Words bits = (Words)values, rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    return __builtin_convertvector(rounded | ((Words)(values != values) & 0x7FC0), Halves);
}

// From bytes with their signs extended. No subnormal float arises, since those are slow.
INLINE Floats from_float8(Words codes) {
    Floats as_normal = (Floats)((codes << 20 & 0x07F00000) + (120 << 23));
    Floats magnitude = minimum(as_normal, multiply_add(as_normal, splat(2), splat(-0x1p-6f)));
    return (Floats)((Words)magnitude | (codes & 0x80000000));
}

// To the nearest even, and no further than 448.
INLINE Words to_float8(Floats values) {
    Floats magnitude = minimum(absolute(values), splat(448));
    Words bits = (Words)magnitude, normal = (bits - (120 << 23) + 0x7FFFF + (bits >> 20 & 1)) >> 20;
    // Adding 2^14 leaves a small value's last place at that of the subnormals, and rounds there.
    Words subnormal = (Words)(magnitude + 0x1p14f) - 0x46800000, is_small = (Words)(magnitude < 0x1p-6f);
    return (is_small & subnormal) | (~is_small & normal) | ((Words)values >> 24 & 0x80);
}

INLINE Floats load_as(Format format, const void *source) {
    if (format == FLOAT32)
        return load(source);
    if (format == INT8)
        return to_floats(load_int8(source));
    if (format == FLOAT8)
        return from_float8((Words)load_int8(source));
    Halves values;
    memcpy(&values, source, sizeof values);
    return format == FLOAT16 ? from_float16(values) : (Floats)(widen(values) << 16);
}

// Elements `at` onward of an array of `size`, and zeros past its end.
INLINE Floats load_within(Format format, const void *array, int64_t at, int64_t size) {
    const char *source = (const char *)array + at * element_bytes(format);
    if (__builtin_expect(at + LANES <= size, 1))
        return load_as(format, source);
    float padded[LANES] = {0};
    if (at < size)
        memcpy(padded, source, (size - at) * element_bytes(format));
    return load_as(format, padded);
}

INLINE void store_within(Format format, void *array, int64_t at, int64_t size, Floats values) {
    char *target = (char *)array + at * element_bytes(format);
    Halves narrow = format == FLOAT16 ? to_float16(values) : to_bfloat16(values);
    const void *source = format == FLOAT32 ? (const void *)&values : (const void *)&narrow;
    if (__builtin_expect(at + LANES <= size, 1))
        memcpy(target, source, LANES * element_bytes(format));
    else if (at < size)
        memcpy(target, source, (size - at) * element_bytes(format));
}

INLINE float sum_lanes(Floats values) { return sum_each(values, values, values, values)[0]; }

INLINE float largest_lane(Floats values) {
    float lanes[LANES];
    store(lanes, values);
    UNROLLED for (int half = LANES / 2; half; half /= 2) for (int lane = 0; lane < half; lane++) lanes[lane] =
        MAX(lanes[lane], lanes[lane + half]);
    return lanes[0];
}

// e^x, to about one unit in the last place. It is exactly 1 at 0, and exactly 0 below -87.
INLINE Floats exponential(Floats x) {
    Floats bounded = minimum(splat(88), maximum(splat(-87), x)), power = nearest(bounded * 1.44269504f);
    // ln 2 in two parts, the first short enough for its multiples to be exact.
    Floats rest = multiply_add(power, splat(-0x1.62ep-1f), bounded);
    rest = multiply_add(power, splat(-0x1.0bfbe8p-15f), rest);
    static const float taylor[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
    Floats sum = splat(1.f / 5040);
    UNROLLED for (int term = 0; term < 7; term++) sum = multiply_add(sum, rest, splat(taylor[term]));
    return where(x < -87, splat(0), sum * (Floats)(((Words)nearest_ints(power) + 127) << 23));
}
