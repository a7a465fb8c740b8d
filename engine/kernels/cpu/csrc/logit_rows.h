// How the sampler reads a row of logits: their format, their mask and their penalties.

static const int IN_REPLY = 2; // As in reference/penalties.py.

typedef struct {
    const float *logits;
    int vocab_size;
    const uint32_t *mask; // Or NULL.
    int mask_words;
} LogitRow;

// A row of a narrower format is widened into `scratch`.
static LogitRow open_row(const Logits *logits, const SamplingRows *rows, int64_t row, float *scratch) {
    const void *data = (const char *)logits->data + row * logits->stride * element_bytes(logits->format);
    for (int at = 0; logits->format != FLOAT32 && at < logits->vocab_size; at += LANES)
        store(scratch + at, load_within(logits->format, data, at, logits->vocab_size));
    int64_t mask = rows->mask_indices[row];
    return (LogitRow){logits->format == FLOAT32 ? data : scratch, logits->vocab_size,
                      mask < 0 ? NULL : rows->masks + mask * rows->mask_words, rows->mask_words};
}

// The logits from token `at` on, with -inf past the vocabulary.
INLINE Floats read_logits(const LogitRow *row, int at) {
    if (__builtin_expect(at + LANES <= row->vocab_size, 1))
        return load(row->logits + at);
    Floats values = load_within(FLOAT32, row->logits, at, row->vocab_size);
    return where(at + lane_numbers() < row->vocab_size, values, splat(-INFINITY));
}

INLINE Ints allowed_lanes(const LogitRow *row, int at) {
    uint32_t word = !row->mask ? ~0u : at / 32 < row->mask_words ? row->mask[at / 32] : 0;
    return ((word >> at % 32) & ((Words){0} + 1) << (Words)lane_numbers()) != 0;
}

// e^x for x <= 0, to 1e-5, in half the instructions of `exponential`. It is never quite 0.
INLINE Floats rough_exponential(Floats x) {
    Floats power = maximum(splat(-100), x * 1.44269504f), shifted = power + 0x1.8p23f;
    Floats rest = power - (shifted - 0x1.8p23f), sum = splat(0.00958285f);
    static const float terms[] = {0.0559064f, 0.240241f, 0.693124f, 1};
    UNROLLED for (int term = 0; term < 4; term++) sum = multiply_add(sum, rest, splat(terms[term]));
    return (Floats)((Words)sum + ((Words)shifted << 23));
}

static void report_mask(LogitRow row, float *allowed_logprob, int32_t *unmasked_id) {
    *allowed_logprob = *unmasked_id = 0;
    if (!row.mask)
        return;
    Floats none = splat(-INFINITY), bests = none, allowed_bests = splat(-FLT_MAX);
    Ints starts = {0};
    for (int at = 0; at < row.vocab_size; at += LANES) {
        Floats values = read_logits(&row, at);
        starts = (Ints)where(values > bests, (Floats)((Ints){0} + at), (Floats)starts);
        bests = maximum(values, bests);
        allowed_bests = maximum(where(allowed_lanes(&row, at), values, none), allowed_bests);
    }
    float best = largest_lane(bests), allowed_best = largest_lane(allowed_bests);
    int first = row.vocab_size - 1;
    for (int lane = 0; lane < LANES; lane++)
        if (bests[lane] == best)
            first = MIN(first, starts[lane] + lane);
    *unmasked_id = first;

    // Allowed tokens are weighed against their own best, so that their mass never underflows.
    Floats allowed_sums = splat(0), forbidden_sums = splat(0);
    for (int at = 0; at < row.vocab_size; at += LANES) {
        Ints allowed = allowed_lanes(&row, at);
        Floats weights =
            rough_exponential(read_logits(&row, at) - where(allowed, splat(allowed_best), splat(best)));
        allowed_sums += where(allowed, weights, splat(0));
        forbidden_sums += where(allowed, splat(0), weights);
    }
    double allowed = allowed_best > -FLT_MAX ? log(sum_lanes(allowed_sums)) + allowed_best - best : -INFINITY;
    *allowed_logprob = fmin(allowed - log(exp(allowed) + sum_lanes(forbidden_sums)), 0);
}

// Saves the raw logits if they are wanted. Returns the row to sample from, which is `scratch` if it has
// penalties.
static LogitRow apply_penalties(LogitRow source, const Penalties *all, int64_t row, int64_t rows,
                                float *scratch) {
    int64_t raw = all->raw_indices[row], table = all->table_indices[row], width = all->vocab_size;
    for (int at = 0; raw >= 0 && at < width; at += LANES)
        store_within(FLOAT32, all->raw + raw * width, at, width, read_logits(&source, at));
    if (table < 0)
        return source;
    float repetition = all->repetition[row], presence = all->presence[row], frequency = all->frequency[row];
    for (int at = 0; at < source.vocab_size; at += LANES) {
        Halves counts = {0};
        if (at + LANES <= width)
            memcpy(&counts, all->counts + table * width + at, sizeof counts);
        else
            memcpy(&counts, all->counts + table * width + at, (width - at) * sizeof(int16_t));
        Ints seen = (Ints)widen(counts);
        for (int draft = 0; draft < all->max_drafts; draft++)
            seen += (at + lane_numbers() == all->drafts[draft * rows + row]) & IN_REPLY;
        Floats values = read_logits(&source, at);
        values = where(seen > 0, where(values > 0, values / repetition, values * repetition), values);
        values -= frequency * to_floats(seen / IN_REPLY);
        values -= where(seen >= IN_REPLY, splat(presence), splat(0));
        store(scratch + at, values + load_within(FLOAT32, all->biases + table * width, at, width));
    }
    source.logits = scratch;
    return source;
}
