/* The Pareto k of a row's importance weights (Vehtari, Simpson, Gelman, Yao and Gabry 2024): the
 * shape of a generalised Pareto distribution, fitted to the largest by the method of Zhang and
 * Stephens (2009). src/vaeber/backends/python/pareto.py is the twin. */
#ifndef VB_NEURAL_PARETO_H
#define VB_NEURAL_PARETO_H

#include "simd/vector.h"

enum { FEWEST_IN_TAIL = 5 };
static const double FLAT_TAIL = 1e-3; /* in nats: a fit to less would be a fit to rounding */

/* The largest log weights so far, as a heap with the least of them first. */
typedef struct {
    double *heap;
    int64_t size;
} largest;

/* The tail, and the weight below it. */
static int64_t kept_weights(int64_t draws) {
    return 1 + (int64_t)ceil(fmin((double)draws / 5, 3 * sqrt((double)draws)));
}

INLINE void replace_least(largest kept, double value) {
    int64_t at = 0;
    for (int64_t child = 1; child < kept.size; at = child, child = 2 * at + 1) {
        child += child + 1 < kept.size && kept.heap[child + 1] < kept.heap[child];
        if (!(kept.heap[child] < value)) {
            break;
        }
        kept.heap[at] = kept.heap[child];
    }
    kept.heap[at] = value;
}

INLINE void keep_if_large(largest kept, double log_weight) {
    if (log_weight > kept.heap[0]) {
        replace_least(kept, log_weight);
    }
}

/* The mean of log(1 - b x), for x in (0, 1]. One logarithm serves a run of factors. */
static double shape_at(double b, const double *x, int64_t count, int64_t run) {
    double sum = 0;
    for (int64_t first = 0; first < count; first += run) {
        double product = 1;
        for (int64_t i = first, end = smaller(first + run, count); i < end; i++) {
            product *= 1 - b * x[i];
        }
        sum += log(product);
    }
    return sum / (double)count;
}

/* Uses up the heap. It is infinite for too few weights, and -1, as if uniform, for equal ones. */
static double pareto_k(largest kept) {
    double *x = kept.heap, cutoff = x[0];
    int64_t count = kept.size - 1;
    while (kept.size > 1) { /* into falling order */
        double least = x[0], moved = x[--kept.size];
        replace_least(kept, moved);
        x[kept.size] = least;
    }
    const double peak = x[0];
    if (count >= FEWEST_IN_TAIL && peak - cutoff < FLAT_TAIL) {
        return -1;
    }
    const double floor = exp(fmax(cutoff - peak, log(DBL_MIN)));
    for (int64_t i = 0; i < count; i++) {
        x[i] = (exp(x[i] - peak) - floor) / (1 - floor);
    }
    while (count && !(x[count - 1] > 0)) {
        count--;
    }
    if (count < FEWEST_IN_TAIL) {
        return INFINITY;
    }
    /* b = -shape / scale is the mean of a grid of values, weighted by their profile likelihood. */
    const double n = (double)count, quartile = x[count - (count + 2) / 4];
    const int64_t grid = 30 + (int64_t)sqrt(n);
    const int64_t run = larger(1, (int64_t)(600 / (10 - log(quartile))));
    double best = -INFINITY, sum = 0, mean = 0;
    for (int64_t j = 0; j < grid; j++) {
        double b = 1 + (1 - sqrt((double)grid / ((double)j + 0.5))) / (3 * quartile);
        double shape = shape_at(b, x, count, run), fit = n * (log(-b / shape) - shape - 1);
        double lesser = exp(-fabs(fit - best));
        if (fit > best) {
            sum = sum * lesser + 1, mean = mean * lesser + b, best = fit;
        } else if (lesser > 0) {
            sum += lesser, mean += lesser * b;
        }
    }
    /* Drawn toward 1/2 as by ten more weights. */
    double k = (n * shape_at(mean / sum, x, count, run) + 5) / (n + 10);
    return isnan(k) ? INFINITY : k;
}

#endif
