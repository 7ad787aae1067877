/* Reads the caller's rows, of any type and strides, as doubles. */
#ifndef VB_SIMD_ROWS_H
#define VB_SIMD_ROWS_H

#include "simd/vector.h"
#include "vaeber.h"

/* The first loop is the second with a constant stride, which lets it be vectorised. */
#define WIDEN_CASE(name, type)                                                                     \
    case name: {                                                                                   \
        type cell;                                                                                 \
        if (stride == sizeof cell) {                                                               \
            for (int64_t j = 0; j < count; j++) {                                                  \
                memcpy(&cell, from + j * (int64_t)sizeof cell, sizeof cell);                       \
                to[j] = (double)cell;                                                              \
            }                                                                                      \
        } else {                                                                                   \
            for (int64_t j = 0; j < count; j++) {                                                  \
                memcpy(&cell, from + j * stride, sizeof cell);                                     \
                to[j] = (double)cell;                                                              \
            }                                                                                      \
        }                                                                                          \
        break;                                                                                     \
    }

static void widen_cells(vb_type type, const char *restrict from, int64_t stride, int64_t count,
                        double *restrict to) {
    switch (type) {
        WIDEN_CASE(VB_F64, double)
        WIDEN_CASE(VB_F32, float)
        WIDEN_CASE(VB_U8, uint8_t)
        WIDEN_CASE(VB_I8, int8_t)
        WIDEN_CASE(VB_U16, uint16_t)
        WIDEN_CASE(VB_I16, int16_t)
        WIDEN_CASE(VB_U32, uint32_t)
        WIDEN_CASE(VB_I32, int32_t)
        WIDEN_CASE(VB_U64, uint64_t)
        WIDEN_CASE(VB_I64, int64_t)
    }
}

/* Whether the cells are aligned doubles, side by side within a row. */
INLINE bool is_plain(const vb_matrix *x) {
    uintptr_t offsets = (uintptr_t)x->data | (uintptr_t)x->row_stride;
    return x->type == VB_F64 && x->column_stride == sizeof(double) && offsets % sizeof(double) == 0;
}

/* `count` cells of a row from column `first` on: in place if plain, or converted into `to`. */
INLINE const double *read_cells(const vb_matrix *x, int64_t row, int64_t first, int64_t count,
                                double *to) {
    const char *from = x->data + row * x->row_stride + first * x->column_stride;
    if (is_plain(x)) {
        return (const double *)from;
    }
    widen_cells(x->type, from, x->column_stride, count, to);
    return to;
}

/* Starts to fetch the beginning of a row that is about to be read out of order. */
INLINE void prefetch_row(const vb_matrix *x, int64_t row) {
    int64_t bytes =
        x->column_stride <= 8 ? smaller(1024, (x->columns - 1) * x->column_stride + 64) : 0;
    for (int64_t offset = 0; offset < bytes; offset += 64) {
        __builtin_prefetch(x->data + row * x->row_stride + offset);
    }
}

#endif
