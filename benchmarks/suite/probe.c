/* One thread's share of the peak and bandwidth probes; machine.py compiles, runs and times them.
 * REAL is float or double, BYTES the vector width, CHAINS the number of independent sums. */
#include <stdint.h>

typedef REAL vector __attribute__((vector_size(BYTES), aligned(sizeof(REAL))));

static double total(const vector sums[CHAINS]) {
    double result = 0;
    for (int chain = 0; chain < CHAINS; chain++) {
        for (unsigned lane = 0; lane < BYTES / sizeof(REAL); lane++) {
            result += sums[chain][lane];
        }
    }
    return result;
}

/* steps x CHAINS multiply-adds of whole vectors. The chains hide the latency, and start apart so
 * that the compiler cannot merge them. */
double multiply_add(int64_t steps, double factor) {
    const vector scale = (vector){0} + (REAL)factor;
    vector sums[CHAINS];
    for (int chain = 0; chain < CHAINS; chain++) {
        sums[chain] = scale * (REAL)chain;
    }
    for (int64_t step = 0; step < steps; step++) {
#pragma GCC unroll 32
        for (int chain = 0; chain < CHAINS; chain++) {
            sums[chain] = sums[chain] * scale + scale;
        }
    }
    return total(sums);
}

/* Reads the buffer once, as CHAINS streams. */
double read_buffer(const vector *buffer, int64_t bytes) {
    const int64_t length = bytes / BYTES / CHAINS;
    vector sums[CHAINS] = {{0}};
    for (int64_t i = 0; i < length; i++) {
#pragma GCC unroll 32
        for (int chain = 0; chain < CHAINS; chain++) {
            sums[chain] += buffer[chain * length + i];
        }
    }
    return total(sums);
}
