/* Moves parameters and optimiser moments between the caller's flat vector and the packed layout. */
#ifndef VB_NEURAL_PARAMETERS_H
#define VB_NEURAL_PARAMETERS_H

#include "neural/network.h"

/* Copies some rows of one panel into the transposed weights. `first_input` is a multiple of LANES.
 */
static void refresh_transposed(const layer *l, int64_t first_input, int64_t inputs,
                               int64_t column) {
    int64_t width = panel_width(l->weights, column);
    for (int64_t i = first_input; l->transposed.cells && i < first_input + inputs; i += LANES) {
        int64_t to_width = panel_width(l->transposed, i);
        const real *from = packed_cell(l->weights, i, column);
        real *to = packed_cell(l->transposed, column, i);
        for (int64_t o = 0; o < width; o += LANES) {
            vec square[LANES];
            UNROLLED for (int k = 0; k < LANES; k++) {
                square[k] = load(from + k * width + o);
            }
            transpose(square);
            UNROLLED for (int k = 0; k < LANES; k++) {
                store(to + (o + k) * to_width, square[k]);
            }
        }
    }
}

static void write_slot(vb_network *net, vb_slot slot, const void *flat) {
    int64_t offset = slot * net->slot_size;
    for (const layer *l = net->layers; l < net->layers + net->n_layers; l++) {
        int64_t inputs = l->weights.depth, outputs = l->weights.columns;
        const real *from = (const real *)flat + l->flat;
        for (int64_t column = 0; column < outputs; column += PANEL) {
            copy_rows(packed_cell(l->weights, 0, column) + offset, panel_width(l->weights, column),
                      from + column, outputs, inputs, smaller(PANEL, outputs - column));
            refresh_transposed(l, 0, slot == VB_PARAMETERS ? inputs : 0, column);
        }
        copy_rows(l->bias + offset, 0, from + inputs * outputs, 0, 1, outputs);
    }
}

static void read_slot(const vb_network *net, vb_slot slot, void *flat) {
    int64_t offset = slot * net->slot_size;
    for (const layer *l = net->layers; l < net->layers + net->n_layers; l++) {
        int64_t inputs = l->weights.depth, outputs = l->weights.columns;
        real *to = (real *)flat + l->flat;
        for (int64_t column = 0; column < outputs; column += PANEL) {
            copy_rows(to + column, outputs, packed_cell(l->weights, 0, column) + offset,
                      panel_width(l->weights, column), inputs, smaller(PANEL, outputs - column));
        }
        copy_rows(to + inputs * outputs, 0, l->bias + offset, 0, 1, outputs);
    }
}

#endif
