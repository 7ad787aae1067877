/* A planned model in the layout that its kernels read, in one allocation. Features lie along
 * vectors, padded with zeros to whole ones. */
#ifndef VB_NEURAL_NETWORK_H
#define VB_NEURAL_NETWORK_H

#include "ops/tape.h"
#include "simd/exp.h"

enum { WORD_BITS = 32 };
enum { ELEMENT_COST = 40 }; /* of a function or a likelihood's cell, in multiply-adds */

typedef struct {
    const vb_stage *stages, *outputs, *end; /* the outputs are the last of the stages */
    int64_t stride, front;                  /* of its tape */
    double cost;                            /* of one row, in multiply-adds */
    bool rounds;                            /* whether any stage has a rounded layer */
} program;

struct vb_network {
    int64_t d, covariates, context, m, block;
    int64_t row_cells; /* room for a loaded row, where a vector may start at any column */
    int64_t notes;     /* the column of its notes */
    program programs[VB_PROGRAMS];
    layer *layers;
    const vb_range *ranges;
    const vb_term *terms;
    int64_t n_layers, n_ranges, n_terms;
    /* An optimiser's moment of a parameter lies `slot` times this far after the parameter. */
    int64_t slot_size;
    real *fixed;
    vb_column *columns;
    double *shift, *divisor, *cell_constants;
    double log_constant;
    int64_t components;
    real *prior_mean, *prior_logvar, *prior_precision; /* components x padded(m) */
    double *prior_log_norm, *prior_weights;
    /* Row c is the XOR of directions 0 .. c, which leads from Sobol' point i - 1 to a point i that
     * has c trailing zeros. WORD_BITS x sobol_stride. */
    uint32_t *sobol_steps;
    int64_t sobol_stride;
};

/* The part of a loaded row's log p(x | z) that its terms leave out. */
INLINE double row_constant(const vb_network *net, const real *row) {
    return net->log_constant + row[net->notes];
}

INLINE bool has_gaps(const vb_network *net, const real *row) {
    return row[net->notes + 1] != 0;
}

/* A copy of rows x columns items, with rows `stride` items apart; NULL for NULL. */
static void *carve_copy(vb_arena *arena, const void *from, int64_t rows, int64_t columns,
                        int64_t stride, size_t size) {
    char *copy = from ? vb_carve(arena, rows, stride, size) : NULL;
    for (int64_t row = 0; copy && row < rows; row++) {
        memcpy(copy + (size_t)(row * stride) * size,
               (const char *)from + (size_t)(row * columns) * size, (size_t)columns * size);
    }
    return copy;
}

/* Gives the size of a slot, which the caller learns from a measuring run. */
static int64_t carve_layers(vb_arena *arena, const vb_plan *plan, vb_network *net) {
    const vb_sizes *sizes = plan->sizes;
    int64_t slots = plan->trainable ? VB_SLOTS : 1, flat = 0, count = sizes->n_constants;
    real *constants = carve_copy(arena, plan->constants, 1, count, count + LANES, sizeof(real));
    int32_t *tables = carve_copy(arena, plan->tables, 1, sizes->n_table, sizes->n_table, 4);
    vb_arena parameters = {vb_carve(arena, slots, net->slot_size, sizeof(real)), 0};
    net->layers = vb_carve(arena, 1, sizes->n_layers, sizeof(layer));
    for (int64_t i = 0; i < sizes->n_layers; i++) {
        const vb_layer *from = &plan->layers[i];
        const int64_t inputs = from->inputs, outputs = from->outputs;
        layer l = {NULL, {NULL, inputs, outputs}, {NULL, outputs, inputs}, flat, NULL, NULL};
        l.bias = vb_carve(&parameters, 1, padded(outputs), sizeof(real));
        l.weights.cells = vb_carve(&parameters, padded(inputs), padded(outputs), sizeof(real));
        if (from->transposed) {
            l.transposed.cells = vb_carve(arena, padded(outputs), padded(inputs), sizeof(real));
        }
        if (net->layers) {
            l.constants = from->constants < 0 ? NULL : constants + from->constants;
            l.table = from->table < 0 ? NULL : tables + from->table;
            net->layers[i] = l;
        }
        flat += (inputs + 1) * outputs;
    }
    return (int64_t)(parameters.used / sizeof(real));
}

static program carve_program(vb_arena *arena, const vb_plan *plan, int index) {
    const vb_program *from = &plan->programs[index];
    program p = {.stride = tape_stride(from->columns), .front = from->front};
    p.cost = (double)from->cost;
    p.stages = carve_copy(arena, plan->stages + from->first, from->count, 1, 1, sizeof(vb_stage));
    if (p.stages) {
        p.end = p.stages + from->count;
        p.outputs = p.end - from->outputs;
        for (const vb_stage *s = p.stages; s < p.end; s++) {
            p.rounds |= s->rounded >= 0;
        }
    }
    return p;
}

static vb_network carve_network(vb_arena *arena, const vb_plan *plan, int64_t slot_size) {
    const vb_sizes *sizes = plan->sizes;
    const int64_t d = sizes->d, m = sizes->m, k = plan->components, columns = d + sizes->covariates;
    vb_network net = {d,
                      sizes->covariates,
                      sizes->context,
                      m,
                      sizes->block,
                      .row_cells = padded(sizes->row_width) + LANES,
                      .slot_size = slot_size};
    net.notes = sizes->row_width - VB_ROW_NOTES;
    net.n_layers = sizes->n_layers;
    net.n_ranges = sizes->n_ranges;
    net.n_terms = sizes->n_terms;
    net.log_constant = plan->log_constant;
    net.components = k;
    vb_carve(arena, 1, 1, sizeof net);
    net.slot_size = carve_layers(arena, plan, &net);
    for (int index = 0; index < VB_PROGRAMS; index++) {
        net.programs[index] = carve_program(arena, plan, index);
    }
    net.ranges = carve_copy(arena, plan->ranges, net.n_ranges, 1, 1, sizeof(vb_range));
    net.terms = carve_copy(arena, plan->terms, net.n_terms, 1, 1, sizeof(vb_term));
    net.fixed = carve_copy(arena, plan->fixed, VB_MAX_OUTPUTS - 1, d, d + LANES, sizeof(real));
    net.shift = carve_copy(arena, plan->shift, 1, columns, columns, sizeof(double));
    net.divisor = carve_copy(arena, plan->divisor, 1, columns, columns, sizeof(double));
    net.columns = carve_copy(arena, plan->columns, d, 1, 1, sizeof(vb_column));
    net.cell_constants = carve_copy(arena, plan->cell_constants, 1, d, d, sizeof(double));
    net.prior_mean = carve_copy(arena, plan->prior_mean, k, m, padded(m), sizeof(real));
    net.prior_logvar = carve_copy(arena, plan->prior_logvar, k, m, padded(m), sizeof(real));
    net.prior_precision = vb_carve(arena, k, padded(m), sizeof(real));
    net.prior_log_norm = carve_copy(arena, plan->prior_log_norm, 1, k, k, sizeof(double));
    net.prior_weights = vb_carve(arena, 1, k, sizeof(double));
    net.sobol_stride = padded(m + VB_MIXTURE_WORDS);
    net.sobol_steps = vb_carve(arena, WORD_BITS, net.sobol_stride, sizeof(uint32_t));
    return net;
}

static vb_status create_network(const vb_plan *plan, vb_network **created) {
    vb_arena arena = {0};
    int64_t slot_size = carve_network(&arena, plan, 0).slot_size;
    arena.used = 0;
    carve_network(&arena, plan, slot_size);
    size_t bytes = arena.used;
    if (!vb_reserve(&arena)) {
        return VB_NO_MEMORY;
    }
    memset(arena.base, 0, bytes);
    vb_network net = carve_network(&arena, plan, slot_size);
    for (int64_t j = 0; j < net.components * padded(net.m); j += LANES) {
        store(net.prior_precision + j, exp_vec(-load(net.prior_logvar + j)));
    }
    for (int64_t c = 0; c < net.components; c++) {
        double log_weight = net.prior_log_norm[c];
        for (int64_t j = 0; j < net.m; j++) {
            log_weight += net.prior_logvar[c * padded(net.m) + j] / 2.0;
        }
        net.prior_weights[c] = exp(log_weight);
    }
    for (int64_t j = 0; j < plan->sobol_width; j++) {
        uint32_t step = 0;
        for (int bit = 0; bit < WORD_BITS; bit++) {
            step ^= (uint32_t)(plan->directions[bit * plan->sobol_width + j] >>
                               (VB_SOBOL_BITS - WORD_BITS));
            net.sobol_steps[bit * net.sobol_stride + j] = step;
        }
    }
    *created = memcpy(arena.base, &net, sizeof net);
    return VB_OK;
}

#endif
