// The Gumbel argmax under a mask, top-k, top-p and min-p, with one task for a row.
//
// Each filter comes down to a lowest score, which bisection finds with no sort. Only the scores above it get
// noise.

enum { RUN_TOKENS = 8 * LANES };

typedef struct {
    const float *logits;
    const SamplingRows *rows;
    int vocab_size, padded_size;
    int32_t *tokens;
    atomic_bool failed;
} SamplingJob;

typedef struct {
    float *scores;    // [size]: masked and tempered, and -inf past the vocabulary.
    float *run_bests; // [size / RUN_TOKENS]
    int size;
    float best;
} Scores;

// False if nothing can be sampled: no finite score is the best.
static bool fill_scores(const SamplingJob *job, int64_t row, float temperature, Scores *scores) {
    const SamplingRows *rows = job->rows;
    const float *logits = job->logits + row * job->vocab_size;
    int64_t mask = rows->mask_indices[row];
    Ints invalid = {0};
    scores->best = -INFINITY;
    for (int run = 0; run < scores->size; run += RUN_TOKENS) {
        Floats best = splat(-INFINITY);
        for (int at = run; at < run + RUN_TOKENS; at += LANES) {
            Ints allowed = at + lane_numbers() < job->vocab_size;
            if (mask >= 0) {
                uint32_t word =
                    at / 32 < rows->mask_words ? rows->masks[mask * rows->mask_words + at / 32] : 0;
                allowed &= ((word >> at % 32) >> (Words)lane_numbers() & 1) != 0;
            }
            Floats values = load_within(FLOAT32, logits, at, job->vocab_size) / temperature;
            values = where(allowed, values, splat(-INFINITY));
            invalid |= values != values;
            best = maximum(best, values);
            store(scores->scores + at, values);
        }
        scores->run_bests[run / RUN_TOKENS] = largest_lane(best);
        scores->best = MAX(scores->best, scores->run_bests[run / RUN_TOKENS]);
    }
    return !any(invalid) && isfinite(scores->best);
}

// The first token from `token` on whose score is at least `floor`, or else `size`.
INLINE int next_candidate(const Scores *scores, int token, float floor) {
    while (token < scores->size)
        if (scores->run_bests[token / RUN_TOKENS] < floor)
            token = (token / RUN_TOKENS + 1) * RUN_TOKENS;
        else if (token % LANES == 0 && !any(load(scores->scores + token) >= floor))
            token += LANES;
        else if (scores->scores[token] < floor)
            token++;
        else
            break;
    return token;
}

typedef enum { COUNT, MASS } Measure;

// Over the scores of at least `floor`: their number, or the sum of exp(score - best).
static double measure_above(const Scores *scores, Measure measure, float floor) {
    double total = 0;
    for (int run = 0; run < scores->size; run += RUN_TOKENS) {
        if (scores->run_bests[run / RUN_TOKENS] < floor)
            continue;
        Floats sum = splat(0);
        for (int at = run; at < run + RUN_TOKENS; at += LANES) {
            Floats values = load(scores->scores + at);
            Floats each = measure == MASS ? exponential(values - scores->best) : splat(1);
            sum += where(values >= floor, each, splat(0));
        }
        total += sum_lanes(sum);
    }
    return total;
}

// The highest floor, from `low` up, above which the measure reaches `wanted`.
static float highest_floor(const Scores *scores, Measure measure, double wanted, float low) {
    // Steps that double find a low end near the best, where most runs are skipped.
    float high = scores->best, bound = high;
    for (float step = 1; bound > low && measure_above(scores, measure, bound) < wanted; step *= 2) {
        high = bound;
        bound -= step;
    }
    low = MAX(low, bound);
    for (float middle; low < (middle = low / 2 + high / 2) && middle < high;)
        if (measure_above(scores, measure, middle) < wanted)
            high = middle;
        else
            low = middle;
    return low;
}

// MurmurHash3's finalizer.
INLINE uint32_t mix_bits(uint32_t bits) {
    bits = (bits ^ bits >> 16) * 0x85EBCA6B;
    bits = (bits ^ bits >> 13) * 0xC2B2AE35;
    return bits ^ bits >> 16;
}

static int gumbel_argmax(const Scores *scores, float floor, const SamplingRows *rows, int64_t row) {
    uint32_t first = mix_bits((uint32_t)rows->key_low[row] + (uint32_t)rows->positions[row] * 0x9E3779B9);
    uint32_t second = mix_bits(first ^ (uint32_t)rows->key_high[row]);
    float winning = -INFINITY;
    int winner = 0;
    for (int token = 0; (token = next_candidate(scores, token, floor)) < scores->size; token++) {
        uint32_t bits = mix_bits(mix_bits((uint32_t)token ^ first) + second);
        // The noise is at most -ln(uniform), which the leading zeros bound without a logarithm.
        if (scores->scores[token] + (__builtin_clz(bits | 1) + 2) * 0.7f < winning)
            continue;
        float uniform = MIN(((float)bits + 0.5f) * 0x1p-32f, 1 - 0x1p-24f);
        float noisy = scores->scores[token] - logf(-log1pf(-uniform));
        if (noisy > winning) {
            winning = noisy;
            winner = token;
        }
    }
    return winner;
}

static int sample_token(const SamplingJob *job, int64_t row, Scores *scores) {
    const SamplingRows *rows = job->rows;
    float temperature = rows->temperature[row], floor = -FLT_MAX;
    if (!fill_scores(job, row, temperature ? temperature : 1, scores))
        return 0;
    if (!temperature)
        return next_candidate(scores, 0, scores->best);
    if (rows->top_k[row] > 0 && rows->top_k[row] < job->vocab_size)
        floor = highest_floor(scores, COUNT, rows->top_k[row], floor);
    if (rows->top_p[row] < 1)
        floor = highest_floor(scores, MASS, rows->top_p[row] * measure_above(scores, MASS, floor), floor);
    if (rows->min_p[row] > 0)
        floor = MAX(floor, scores->best + logf(rows->min_p[row]));
    return gumbel_argmax(scores, floor, rows, row);
}

static void sample_row(void *context, int64_t row) {
    SamplingJob *job = context;
    size_t size = job->padded_size;
    float *memory = allocate((size + size / RUN_TOKENS) * sizeof(float));
    if (memory)
        job->tokens[row] = sample_token(job, row, &(Scores){memory, memory + size, size, 0});
    else
        job->failed = true;
    free(memory);
}

static bool sample(const float *logits, int32_t count, int32_t vocab_size, const SamplingRows *rows,
                   int32_t *tokens) {
    SamplingJob job = {logits, rows, vocab_size, ROUND_UP(vocab_size, RUN_TOKENS), tokens, false};
    parallel_for(sample_row, &job, count);
    return !job.failed;
}
