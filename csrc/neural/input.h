/* Turns one of the caller's rows into what the networks see. */
#ifndef VB_NEURAL_INPUT_H
#define VB_NEURAL_INPUT_H

#include "neural/network.h"
#include "neural/noise.h"
#include "simd/rows.h"

enum { INPUT_RUN = 512 };

typedef struct {
    uint64_t digest; /* of the standardised values */
    uint8_t flags;
} row_facts;

INLINE uint64_t row_key(row_facts facts, uint64_t seed) {
    return derive(mix64(seed), facts.digest);
}

/* Denormals count as zero, so that flushing them changes nothing, and so does -0. */
INLINE uint32_t word_of(float value) {
    uint32_t word;
    memcpy(&word, &value, sizeof word);
    return word & UINT32_C(0x7F800000) ? word : 0;
}

#define COARSE 4096.0f

INLINE uint32_t hashed(uint32_t word, uint32_t salt) {
    word += salt * GOLDEN_32;
    MIX32(word);
    return word;
}

/* Some cells' share of the digest, which is the same in either dtype: of each rounded to float32,
 * and where that is COARSE also of what the rounding took off. Most rows need only the first loop.
 */
INLINE uint64_t digest_of(const double *cells, int64_t first, int64_t count) {
    uint64_t digest = 0;
    uint32_t coarse = 0;
    for (int64_t j = 0; j < count; j++) {
        digest += hashed(word_of((float)cells[j]), (uint32_t)first + (uint32_t)j);
        coarse |= fabsf((float)cells[j]) >= COARSE;
    }
    for (int64_t j = 0; coarse && j < count; j++) {
        float rounded = (float)cells[j];
        uint32_t rest =
            word_of((float)(cells[j] - rounded)) & -(uint32_t)(fabsf(rounded) >= COARSE);
        uint32_t word = word_of(rounded), column = (uint32_t)first + (uint32_t)j;
        digest += (uint64_t)hashed(word, column + rest) - hashed(word, column);
    }
    return digest;
}

static uint8_t support_flags(const vb_network *net, const real *row) {
    uint8_t flags = 0;
    for (const vb_range *range = net->ranges; range < net->ranges + net->n_ranges; range++) {
        const real low = (real)range->low, high = (real)range->high;
        bits outside = {0}, fractional = {0};
        for (int64_t j = 0, count = range->count; j < count; j += LANES) {
            /* Adding 1 / epsilon rounds a smaller number to a whole one. Larger ones are whole. */
            const real whole = (real)(INT64_C(1) << MANTISSA_BITS);
            vec v = load(row + range->first + j), size = at_most(magnitude(v), whole);
            outside |= first_lanes(count - j) & (WHERE(v < low) | WHERE(v > high));
            fractional |=
                first_lanes(count - j) & WHERE(size + whole - whole != size) & WHERE(v == v);
        }
        flags |= (any(outside) ? VB_OUTSIDE : 0) | (any(fractional) ? range->fraction : 0);
    }
    return flags & VB_OUTSIDE ? VB_OUTSIDE : flags;
}

static double total_of(const real *cells, int64_t count) {
    enum { CHAINS = 8 }; /* of additions, which do not wait for each other */
    double sums[CHAINS] = {0}, total = 0;
    int64_t j = 0;
    for (; j + CHAINS <= count; j += CHAINS) {
        for (int k = 0; k < CHAINS; k++) {
            sums[k] += cells[j + k];
        }
    }
    for (int k = 0; k < CHAINS; k++) {
        total += sums[k] + (j + k < count ? cells[j + k] : 0);
    }
    return total;
}

static void derive_cells(const vb_range *range, real *row) {
    const real *from = row + range->first;
    real *to = row + range->to;
    if (range->classes == VB_SUM) {
        *to = (real)total_of(from, range->count);
        return;
    }
    for (int64_t j = 0; j < range->count; j++) {
        if (range->classes == VB_IS_GAP) {
            to[j] = isnan(from[j]) != 0;
        }
        const real other = isnan(from[j]) ? NAN : 0;
        for (int64_t k = 0; k < range->classes; k++) {
            to[j * range->classes + k] = from[j] == (real)k ? 1 : other;
        }
    }
}

/* What the loading of a row has found so far. */
typedef struct {
    double constant; /* less the network's */
    bool missing, gaps, impossible;
} findings;

/* Some cells after the columns' steps, with NaN for one that its column cannot hold. */
static const double *stepped_cells(const vb_network *net, const vb_matrix *x, int64_t row,
                                   int64_t first, int64_t count, double *to, findings *found) {
    for (int64_t j = 0; j < count; j++) {
        const vb_column *c = first + j < net->d ? net->columns + first + j : NULL;
        double cell = *read_cells(x, row, c ? (int64_t)c->source : first + j, 1, to + j);
        if (!isfinite(cell)) {
            found->missing = true;
        } else if (c && (cell < c->low || cell > c->high || (c->whole && cell != rint(cell)))) {
            cell = NAN;
            found->constant -= c->penalty;
            found->impossible = true;
        } else if (c) {
            cell = c->logged ? log(cell + c->offset) : cell + c->offset;
            found->constant -= c->logged ? cell : 0;
        }
        to[j] = cell;
    }
    return to;
}

/* Writes the loaded row, with x standardised and NaN in its gaps. Without `inspect`, only
 * VB_MISSING is looked for. */
static row_facts load_row(const vb_network *net, const vb_matrix *x, int64_t row, bool inspect,
                          real *restrict to) {
    row_facts facts = {0};
    findings found = {0};
    store(to + padded(x->columns) - LANES, splat(0));
    for (int64_t first = 0; first < x->columns; first += INPUT_RUN) {
        double widened[INPUT_RUN], scaled[INPUT_RUN];
        int64_t count = smaller(INPUT_RUN, x->columns - first);
        const double *given = net->columns
                                  ? stepped_cells(net, x, row, first, count, widened, &found)
                                  : read_cells(x, row, first, count, widened);
        const double *cells = given;
        uint64_t gaps = 0;
        for (int64_t j = 0; j < count; j++) {
            gaps |= !(fabs(given[j]) <= DBL_MAX);
        }
        if (net->divisor) {
            const double *shift = net->shift + first, *divisor = net->divisor + first;
            for (int64_t j = 0; j < count; j++) {
                scaled[j] = (given[j] - shift[j]) / divisor[j];
            }
            cells = scaled;
        }
        for (int64_t j = 0; j < count; j++) {
            to[first + j] = (real)cells[j];
        }
        for (int64_t j = 0; gaps && j < count; j++) {
            scaled[j] = isfinite(given[j]) ? cells[j] : FLT_MAX; /* one spelling for the digest */
            if (!isfinite(given[j])) {
                to[first + j] = NAN;
                found.constant -= first + j < net->d ? net->cell_constants[first + j] : 0;
            }
        }
        found.gaps |= gaps != 0;
        facts.digest += inspect ? digest_of(gaps ? scaled : cells, first, count) : 0;
    }
    for (const vb_range *range = net->ranges; range < net->ranges + net->n_ranges; range++) {
        if (range->to >= 0) {
            derive_cells(range, to);
        }
    }
    to[net->notes] = (real)found.constant;
    to[net->notes + 1] = found.gaps;
    facts.flags = inspect ? support_flags(net, to) : 0;
    facts.flags |= inspect && found.impossible && facts.flags != VB_OUTSIDE ? VB_IMPOSSIBLE : 0;
    facts.flags |= (net->columns ? found.missing : found.gaps) ? VB_MISSING : 0;
    return facts;
}

/* The encoder sees zeros in a loaded row's gaps. */
static void hide_gaps(const vb_network *net, real *row) {
    for (int64_t j = 0; has_gaps(net, row) && j < net->notes; j++) {
        row[j] = isnan(row[j]) ? 0 : row[j];
    }
}

/* Puts a z in each row of the tape, padded with zeros. They are `apart` cells apart. */
static void load_latents(tape t, const real *z, int64_t m, int64_t apart) {
    for (int64_t row = 0; row < t.rows; row++) {
        for (int64_t j = 0; j < m; j += LANES) {
            store(t.value + row * t.stride + j, load_some(z + row * apart + j, m - j));
        }
    }
}

/* Puts a loaded row's context after the z of `count` rows of the decoder's tape. */
INLINE void load_context(const vb_network *net, const real *x, tape t, int64_t first,
                         int64_t count) {
    if (net->context) {
        real *to = t.value + first * t.stride + padded(net->m);
        copy_rows(to, t.stride, x + net->d, 0, count, net->context);
    }
}

#endif
