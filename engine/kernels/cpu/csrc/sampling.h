// The Gumbel argmax under penalties, a mask, top-k, top-p and min-p, with one task for a row.
//
// Each filter comes down to a lowest score, which bisection finds with no sort. Only the scores above it get
// noise.
#include "logit_rows.h"

enum { RUN_TOKENS = 8 * LANES };

// These three are explained in reference/sampling.py.
enum { MAX_WIDTH = 8 };
static const float NOISE_SHARE = 0.65f, UNLISTED_WEIGHT = 8;

typedef struct {
    const Logits *logits;
    const SamplingRows *rows;
    const Penalties *penalties;
    const Samples *results;
    atomic_bool failed;
} SamplingJob;

typedef struct {
    float *scores;    // [size]: penalized, masked and tempered, and -inf past the vocabulary.
    float *run_bests; // [size / RUN_TOKENS]
    int size;
    float best;
} Scores;

// False if nothing can be sampled: no finite score is the best.
static bool fill_scores(LogitRow source, float temperature, Scores *scores) {
    Ints invalid = {0};
    scores->best = -INFINITY;
    for (int run = 0; run < scores->size; run += RUN_TOKENS) {
        Floats best = splat(-INFINITY);
        for (int at = run; at < run + RUN_TOKENS; at += LANES) {
            Floats values = read_logits(&source, at) / temperature;
            values = where(allowed_lanes(&source, at), values, splat(-INFINITY));
            invalid |= values != values;
            best = maximum(best, values);
            store(scores->scores + at, values);
        }
        scores->run_bests[run / RUN_TOKENS] = largest_lane(best);
        scores->best = MAX(scores->best, scores->run_bests[run / RUN_TOKENS]);
    }
    return !any(invalid) && isfinite(scores->best);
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
INLINE Words mix_bits(Words bits) {
    bits = (bits ^ bits >> 16) * 0x85EBCA6B;
    bits = (bits ^ bits >> 13) * 0xC2B2AE35;
    return bits ^ bits >> 16;
}

typedef struct {
    Words first, second;
    bool silent; // At temperature 0 there is no noise.
} Noise;

INLINE Noise noise_of(const SamplingRows *rows, int64_t row) {
    uint32_t seed = (uint32_t)rows->key_low[row] + (uint32_t)rows->positions[row] * 0x9E3779B9;
    Words first = mix_bits((Words){0} + seed);
    return (Noise){first, mix_bits(first ^ (uint32_t)rows->key_high[row]), !rows->temperature[row]};
}

INLINE float gumbel(uint32_t bits) {
    return -logf(-log1pf(-MIN(((float)bits + 0.5f) * 0x1p-32f, 1 - 0x1p-24f)));
}

// The noise is at most -ln(uniform), which a float's bits, read as an integer, bound without a logarithm.
INLINE Floats gumbel_bound(Words bits) {
    Floats log2_below = to_floats((Ints)to_floats((Ints)(bits >> 1))) * 0x1p-23f - (127 + 31);
    return 0.01f - 0.6932f * log2_below;
}

typedef struct {
    int id;
    float noise, key;
} Candidate;

// Moves `list[place]` forward past those with a smaller key.
INLINE void sift_forward(Candidate *list, int place) {
    Candidate moved = list[place];
    for (; place > 0 && list[place - 1].key < moved.key; place--)
        list[place] = list[place - 1];
    list[place] = moved;
}

// Lists up to `wanted` tokens with the best noisy scores, among the scores of at least `floor`. The best
// comes first, and of equals the smaller id. Returns how many there are.
static int best_noisy(const Scores *scores, float floor, const Noise *noise, int wanted, Candidate *list) {
    float bar = -INFINITY;
    int count = 0;
    for (int run = 0; run < scores->size; run += RUN_TOKENS) {
        float run_best = scores->run_bests[run / RUN_TOKENS];
        if (run_best < floor || (noise->silent && run_best <= bar))
            continue;
        for (int at = run; at < run + RUN_TOKENS; at += LANES) {
            Floats values = load(scores->scores + at);
            Words bits = mix_bits(mix_bits((Words)(at + lane_numbers()) ^ noise->first) + noise->second);
            Floats bounds = noise->silent ? values : values + gumbel_bound(bits);
            if (!any((values >= floor) & (bounds > bar)))
                continue;
            for (int lane = 0; lane < LANES; lane++) {
                if (!(values[lane] >= floor && bounds[lane] > bar))
                    continue;
                float own = noise->silent ? 0 : gumbel(bits[lane]);
                if (!(values[lane] + own > bar))
                    continue;
                count = MIN(count + 1, wanted);
                list[count - 1] = (Candidate){at + lane, own, values[lane] + own};
                sift_forward(list, count - 1);
                if (count == wanted)
                    bar = list[count - 1].key;
            }
        }
    }
    return count;
}

// Stores the sample, then the other candidates among the scores of at least `lowest`, by their chances.
static void rank_candidates(const SamplingJob *job, int64_t row, const Scores *scores, float lowest,
                            const Noise *noise, Candidate winner) {
    Candidate pool[MAX_WIDTH], list[MAX_WIDTH] = {winner};
    int found = best_noisy(scores, lowest, noise, MAX_WIDTH, pool), count = 1;
    for (int index = 0; index < found && count < MAX_WIDTH; index++)
        if (pool[index].id != winner.id)
            list[count++] = pool[index];
    float temperature = noise->silent ? 1 : job->rows->temperature[row], best = -INFINITY;
    for (int index = 0; index < count; index++) {
        list[index].key = temperature * (scores->scores[list[index].id] + NOISE_SHARE * list[index].noise);
        best = MAX(best, list[index].key);
        if (index > 0)
            sift_forward(list + 1, index - 1);
    }
    float weights[MAX_WIDTH] = {0}, total = 0;
    for (int index = 0; index < count; index++)
        total += weights[index] = expf(list[index].key - best);
    total += UNLISTED_WEIGHT * MIN(weights[0], weights[MAX_WIDTH - 1]);
    const Samples *results = job->results;
    for (int index = 0; index < MIN(results->width, MAX_WIDTH); index++) {
        results->ids[row * results->width + index] = index < count ? list[index].id : winner.id;
        results->chances[row * results->width + index] =
            total > 0 ? MIN(weights[index], weights[0]) / total : 0;
    }
}

// The lowest score that the row's filters keep, given the lowest that top-k keeps.
static float filtered_floor(const Scores *scores, const SamplingRows *rows, int64_t row, float floor) {
    if (rows->top_p[row] < 1)
        floor = highest_floor(scores, MASS, rows->top_p[row] * measure_above(scores, MASS, floor), floor);
    return rows->min_p[row] > 0 ? MAX(floor, scores->best + logf(rows->min_p[row])) : floor;
}

static void choose_tokens(const SamplingJob *job, int64_t row, const Scores *scores) {
    const SamplingRows *rows = job->rows;
    Noise noise = noise_of(rows, row);
    int top_k = noise.silent || rows->top_k[row] >= job->logits->vocab_size ? 0 : rows->top_k[row];
    float kth = top_k > 0 ? highest_floor(scores, COUNT, top_k, -FLT_MAX) : -FLT_MAX;
    Candidate winner = {0};
    best_noisy(scores, noise.silent ? scores->best : filtered_floor(scores, rows, row, kth), &noise, 1,
               &winner);
    if (!job->results->chances) {
        job->results->ids[row] = winner.id;
        return;
    }
    float lowest = 0 < top_k && top_k < MAX_WIDTH ? highest_floor(scores, COUNT, MAX_WIDTH, -FLT_MAX) : kth;
    rank_candidates(job, row, scores, lowest, &noise, winner);
}

static void sample_row(void *context, int64_t row) {
    SamplingJob *job = context;
    const Samples *results = job->results;
    size_t size = ROUND_UP(job->logits->vocab_size, RUN_TOKENS), width = results->width;
    float *memory = allocate((size + size / RUN_TOKENS) * sizeof(float));
    if (!memory) {
        job->failed = true;
        return;
    }
    memset(results->ids + row * width, 0, width * sizeof(int32_t));
    if (results->chances)
        memset(results->chances + row * width, 0, width * sizeof(float));
    LogitRow source = open_row(job->logits, job->rows, row, memory);
    if (results->allowed_logprobs)
        report_mask(source, results->allowed_logprobs + row, results->unmasked_ids + row);
    if (job->penalties)
        source = apply_penalties(source, job->penalties, row, job->logits->rows, memory);
    Scores scores = {memory, memory + size, size, 0};
    float temperature = job->rows->temperature[row];
    if (fill_scores(source, temperature ? temperature : 1, &scores))
        choose_tokens(job, row, &scores);
    free(memory);
}

static bool sample(const Logits *logits, const SamplingRows *rows, const Penalties *penalties,
                   const Samples *results) {
    SamplingJob job = {logits, rows, penalties, results, false};
    parallel_for(sample_row, &job, logits->rows);
    return !job.failed;
}
