/* How rows are shared among threads. No result depends on it. */
#ifndef VB_NEURAL_BLOCKS_H
#define VB_NEURAL_BLOCKS_H

#include "neural/network.h"

enum { FEW_ROWS = 2 * TILE_ROWS, BLOCK_ROWS = 32 * TILE_ROWS, BLOCK_CELLS = 1 << 20 };
enum { MOST_SCRATCH = 32 << 20 };     /* bytes of tape for a thread, unless one row needs more */
static const double BLOCK_COST = 1e9; /* multiply-adds: keeps a task short enough for Ctrl-C */

/* A few rows take as long as a tile of them, since both wait for the weights. */
static vb_team team_for_rows(const vb_call *call, double rows, double cost) {
    return vb_team_for(call, fmax(rows, TILE_ROWS) * cost, VB_FLUSH_DENORMALS);
}

/* The rows of a task: enough to reuse the weights, few enough to bound the scratch of `cells` a
 * row, and in tasks that divide evenly among the team. */
static int64_t block_rows(const vb_network *net, const vb_team *team, int64_t rows, int64_t cells,
                          double cost) {
    const int64_t room = larger(1, MOST_SCRATCH / (cells * (int64_t)sizeof(real)));
    if (net->block) {
        return smaller(rows, net->block);
    }
    if (rows <= FEW_ROWS) {
        return larger(1, smaller(rows, room));
    }
    int64_t most = smaller(smaller(BLOCK_ROWS, BLOCK_CELLS / cells), (int64_t)(BLOCK_COST / cost));
    most = larger(1, most / TILE_ROWS) * TILE_ROWS;
    int64_t rounds = ceil_div(rows, most * team->size), even = ceil_div(rows, rounds * team->size);
    even = rounds > 2 ? ceil_div(even, TILE_ROWS) * TILE_ROWS : larger(TILE_ROWS, even);
    return smaller(smaller(even, rows), room);
}

/* A job of few rows is one task on the calling thread, which shares out each layer's columns. */
static vb_team *helpers_for(vb_team *team, int64_t rows, int64_t block) {
    bool shared = rows <= smaller(block, FEW_ROWS) && team->size > 1;
    return shared || team->call.external ? team : NULL;
}

#endif
