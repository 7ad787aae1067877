/* The centres that draws are offset from, in floats. */
#ifndef VB_NEURAL_CENTRES_H
#define VB_NEURAL_CENTRES_H

#include "neural/input.h"
#include "neural/sensitivity.h"

/* A thread's latest centres: `held[1]` rows from row `held[0]` on. */
typedef struct {
    int64_t *held;
    tape tape;
    real *outputs; /* a tape of the rounded stages' outputs before their functions */
    real *x;
    centre_facts *facts;
    sensitivity *sensitivities; /* for each row and layer */
} centre_set;

static centre_set carve_centres(vb_arena *arena, const vb_network *net, int64_t rows) {
    centre_set c;
    c.held = vb_carve(arena, 1, 2, sizeof(int64_t));
    c.tape = carve_tape(arena, net->programs[VB_DECODE_KEPT].stride, rows, true);
    c.outputs = vb_carve(arena, rows, c.tape.stride, sizeof(real));
    c.x = vb_carve(arena, rows, net->row_cells, sizeof(real));
    c.facts = vb_carve(arena, rows, 1, sizeof(centre_facts));
    c.sensitivities = vb_carve(arena, rows, net->n_layers, sizeof(sensitivity));
    return c;
}

/* The stage of the centres' program that has this rounded layer. */
INLINE const vb_stage *centre_stage(const vb_network *net, int64_t rounded) {
    const vb_stage *s = net->programs[VB_DECODE_KEPT].stages;
    while (s->rounded != rounded) {
        s++;
    }
    return s;
}

/* For the rows of x that are `held`, whose z is on the tape. */
static void decode_centres(const vb_network *net, const vb_matrix *x, centre_set c) {
    const program *p = &net->programs[VB_DECODE_KEPT];
    const tape t = c.tape;
    for (int64_t i = 0; i < t.rows; i++) {
        load_row(net, x, c.held[0] + i, false, c.x + i * net->row_cells);
        load_context(net, c.x + i * net->row_cells, t, i, 1);
    }
    for (const vb_stage *s = p->stages; s < p->end; s++) {
        vb_stage op_alone = *s;
        op_alone.n_functions = 0;
        run_stage(net, &op_alone, t, 0, s->width);
        if (multiplies_errors(net, s)) {
            copy_rows(c.outputs + s->column, t.stride, t.value + s->column, t.stride, t.rows,
                      s->width);
        }
        apply_functions(s, t, 0, s->width);
        if (s->n_functions) {
            wake_units(s, t);
        }
    }
    for (int64_t i = 0; i < t.rows; i++) {
        const real *row = c.x + i * net->row_cells;
        c.facts[i] = (centre_facts){.log_p = likelihood_gradient(net, row, t, i)};
        c.facts[i].cells = add_typical_gradient(net, row, t, i);
    }
    for (const vb_stage *s = p->end; s > p->stages;) {
        backward_stage(net, --s, t);
        for (int64_t i = 0; multiplies_errors(net, s) && i < t.rows; i++) {
            c.facts[i].roundings +=
                float_variance(net, s, tape_rows(t, i, 1), c.outputs + i * t.stride);
            if (s->rounded >= 0) {
                c.sensitivities[i * net->n_layers + s->rounded] =
                    sensitivity_of(net, s, tape_rows(t, i, 1));
            }
        }
    }
}

#endif
