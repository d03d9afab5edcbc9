// The two walks over a sample. A thread takes a block of classes at a time, and does all its work
// while the block is in the core's own cache. Logits are in base 2.
// library.py declares the same structures.

#include <omp.h>

#include "rows.h"
#include "vectors.h"

// A block's logits for one panel of samples.
typedef floats Logits[BLOCK][2];
enum { PACKS = BLOCK * 2 / 4, TERMS_STRIDE = DEPTH + PANEL };

typedef struct {
    Tables tables;
    const int64_t *rows;  // Of each slot; NULL if they are the same.
    int64_t size, threads;
    int64_t stride;   // Of the next two.
    float *units;     // (threads, BLOCK, stride), and zero past the width.
    float *gradient;  // (threads, BLOCK + 3, stride)
    float *terms;     // (threads, BLOCK, TERMS_STRIDE)
} Walk;

typedef struct {
    int64_t panels;
    const float *by_sample;     // The queries as (panels, width, PANEL),
    const float *by_dimension;  // and as (width / PANEL, panels × PANEL, PANEL).
    const int64_t *slots;       // Of each sample's own class, or −1.
    bits *kept;                 // The packed logits of the first blocks.
    int64_t kept_blocks;
    double step;  // Of the packed logits.
    // The gradient of a logit is factor × 2^(logit − shift), and that of the own class is `own`.
    const floats *shift, *factor;
    const float *own;
} Batch;

static int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

static Walk with_own_buffers(Walk walk) {
    int64_t thread = omp_get_thread_num();
    walk.units += thread * BLOCK * walk.stride;
    walk.gradient += thread * (BLOCK + 3) * walk.stride;
    walk.terms += thread * BLOCK * TERMS_STRIDE;
    return walk;
}

static int64_t block_size(const Walk *walk, int64_t block) {
    return smaller(BLOCK, walk->size - block * BLOCK);
}

static int64_t row_of(const Walk *walk, int64_t block, int64_t place) {
    return walk->rows ? walk->rows[block * BLOCK + place] : block * BLOCK + place;
}

static bits *kept_logits(const Batch *batch, int64_t block, int64_t panel) {
    if (block >= batch->kept_blocks) return NULL;
    return batch->kept + (block * batch->panels + panel) * PACKS * 3;
}

static void gather(const Walk *walk, int64_t block) {
    int64_t size = block_size(walk, block), stride = walk->stride;
    for (int64_t place = 0; place < size; place++)
        read_unit_center(&walk->tables, row_of(walk, block, place), walk->units + place * stride);
    memset(walk->units + size * stride, 0, (BLOCK - size) * stride * sizeof(float));
}

static void compute_logits(const Walk *walk, const Batch *batch, int64_t panel, Logits logits) {
    int64_t width = walk->tables.width;
    const float *queries = batch->by_sample + panel * width * PANEL;
    for (int place = 0; place < BLOCK; place += STRIP) {
        Strip units = {walk->units + place * walk->stride, walk->stride, 1};
        multiply(units, queries, width, (float *)logits[place], PANEL, NULL);
    }
}

// Set the entry of each sample's own class, if it is in this block. NULL stands for −∞.
static void set_own_entries(
    const Batch *batch, int64_t block, int64_t panel, float *matrix, int stride, const float *values
) {
    for (int column = 0; column < PANEL; column++) {
        int64_t sample = panel * PANEL + column, place = batch->slots[sample] - block * BLOCK;
        if (place >= 0 && place < BLOCK)
            matrix[place * stride + column] = values ? values[sample] : -INFINITY;
    }
}

// Turn logits into exponentials, and bring the running shift and total up to date.
// `decay` is set to what earlier sums must be multiplied by.
static void exponentiate(Logits logits, floats shift[2], floats total[2], floats decay[2]) {
    floats largest[2] = {logits[0][0], logits[0][1]}, raised[2], sum[2] = {0};
    for (int i = 1; i < BLOCK; i++)
        for (int h = 0; h < 2; h++) largest[h] = at_least(largest[h], logits[i][h]);
    for (int h = 0; h < 2; h++) raised[h] = at_least(largest[h] - (float)HEADROOM, shift[h]);
    for (int i = 0; i < BLOCK; i++)
        for (int h = 0; h < 2; h++)
            sum[h] += logits[i][h] = power_of_two(logits[i][h] - raised[h], LOWEST_EXPONENT);
    for (int h = 0; h < 2; h++) {
        decay[h] = power_of_two(shift[h] - raised[h], LOWEST_EXPONENT - HEADROOM);
        total[h] = total[h] * decay[h] + sum[h];
        shift[h] = raised[h];
    }
}

static void score_block(
    const Walk *walk, const Batch *batch, int64_t block,
    floats *shift, floats *total, float *weighted
) {
    gather(walk, block);
    for (int64_t panel = 0; panel < batch->panels; panel++) {
        _Alignas(64) Logits logits;
        compute_logits(walk, batch, panel, logits);
        bits *kept = kept_logits(batch, block, panel);
        for (int i = 0; kept && i < PACKS; i++)
            pack((floats *)logits + 4 * i, batch->step, kept + 3 * i);

        set_own_entries(batch, block, panel, (float *)logits, PANEL, NULL);
        for (int64_t place = block_size(walk, block); place < BLOCK; place++)
            logits[place][0] = logits[place][1] = splat(-INFINITY);
        floats decay[2];
        exponentiate(logits, shift + 2 * panel, total + 2 * panel, decay);

        for (int64_t start = 0; weighted && start < walk->tables.width; start += STRIP) {
            Strip units = {walk->units + start, 1, walk->stride};
            float *out = weighted + (panel * walk->stride + start) * PANEL;
            multiply(units, (float *)logits, BLOCK, out, PANEL, decay);
        }
    }
}

// For each sample, add 2^(logit − shift) over the other classes to `total`, and those times the
// unit centers to `weighted`, if it is given. Each has a part for each thread's share of the
// blocks; that of `weighted` is (panels, stride, PANEL).
void score(const Walk *walk, const Batch *batch, floats *shift, floats *total, float *weighted) {
    // Fixed shares, so that the order of the sums is the same in every run.
#pragma omp parallel for num_threads(walk->threads)
    for (int64_t share = 0; share < walk->threads; share++) {
        Walk own = with_own_buffers(*walk);
        int64_t first = share * batch->panels;
        float *part = weighted ? weighted + first * walk->stride * PANEL : NULL;
        for (int64_t block = share; block * BLOCK < walk->size; block += walk->threads)
            score_block(&own, batch, block, shift + 2 * first, total + 2 * first, part);
    }
}

// Write the gradient of a panel's logits to `terms`.
static void differentiate(
    const Walk *walk, const Batch *batch, int64_t block, int64_t panel, float *terms
) {
    _Alignas(64) Logits logits;
    const bits *kept = kept_logits(batch, block, panel);
    if (!kept) compute_logits(walk, batch, panel, logits);
    for (int i = 0; kept && i < PACKS; i++)
        unpack(kept + 3 * i, batch->step, (floats *)logits + 4 * i);
    const floats *shift = batch->shift + 2 * panel, *factor = batch->factor + 2 * panel;
    for (int i = 0; i < BLOCK; i++) {
        floats low = factor[0] * power_of_two(logits[i][0] - shift[0], LOWEST_EXPONENT);
        floats high = factor[1] * power_of_two(logits[i][1] - shift[1], LOWEST_EXPONENT);
        floats *row = (floats *)(terms + i * TERMS_STRIDE);
        row[0] = low, row[1] = high;
    }
    set_own_entries(batch, block, panel, terms, TERMS_STRIDE, batch->own);
}

// Write a batch's gradient for the block's unit centers, or with `add`, add it.
static void form_gradient(const Walk *walk, const Batch *batch, int64_t block, int add) {
    int64_t samples = batch->panels * PANEL;
    floats ones[2] = {splat(1), splat(1)};
    for (int64_t first = 0; first < samples; first += DEPTH, add = 1) {
        int64_t depth = smaller(DEPTH, samples - first);
        for (int64_t column = 0; column < depth; column += PANEL)
            differentiate(walk, batch, block, (first + column) / PANEL, walk->terms + column);
        for (int64_t start = 0; start < walk->tables.width; start += PANEL) {
            const float *queries = batch->by_dimension + start * samples + first * PANEL;
            for (int place = 0; place < BLOCK; place += STRIP) {
                Strip terms = {walk->terms + place * TERMS_STRIDE, TERMS_STRIDE, 1};
                float *out = walk->gradient + place * walk->stride + start;
                multiply(terms, queries, depth, out, walk->stride, add ? ones : NULL);
            }
        }
    }
}

// Form each block's gradient from all the batches, and update its rows at once.
void update(const Walk *walk, const Batch *batches, int count, const Rule *rule) {
#pragma omp parallel for num_threads(walk->threads) schedule(dynamic)
    for (int64_t block = 0; block < (walk->size + BLOCK - 1) / BLOCK; block++) {
        Walk own = with_own_buffers(*walk);
        int all_kept = 1;
        for (int i = 0; i < count; i++) all_kept &= block < batches[i].kept_blocks;
        if (!all_kept) gather(&own, block);
        for (int i = 0; i < count; i++) form_gradient(&own, batches + i, block, i > 0);
        float *spare = own.gradient + BLOCK * own.stride;
        for (int64_t place = 0; place < block_size(walk, block); place++) {
            float *gradient = own.gradient + place * own.stride;
            update_row(&walk->tables, row_of(walk, block, place), gradient, rule, spare);
        }
    }
}
