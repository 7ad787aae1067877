/* Runs one job of the C core on the fastest instruction set of this CPU, and names that set on
 * standard error. Arrays arrive on standard input and leave on standard output, each after its
 * length in bytes; an empty one stands for NULL. Memory is freed by exiting. */
#include "vaeber.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const vb_call CALL = {.threads = 2};

static void require(bool condition) {
    if (!condition) {
        exit(EXIT_FAILURE);
    }
}

static void *receive(void) {
    int64_t bytes;
    require(fread(&bytes, sizeof bytes, 1, stdin) == 1);
    void *array = bytes ? malloc((size_t)bytes) : NULL;
    require(!bytes || fread(array, (size_t)bytes, 1, stdin) == 1);
    return array;
}

static double number(void) {
    return *(double *)receive();
}

static void send(const void *array, int64_t bytes) {
    fwrite(&bytes, sizeof bytes, 1, stdout);
    fwrite(array, (size_t)bytes, 1, stdout);
}

static double *doubles(int64_t count) {
    return calloc((size_t)count, sizeof(double));
}

static vb_matrix receive_rows(void) {
    vb_matrix x = {.type = VB_F64, .column_stride = sizeof(double)};
    x.rows = (int64_t)number();
    x.columns = (int64_t)number();
    x.row_stride = x.columns * x.column_stride;
    x.data = receive();
    return x;
}

static void linear_job(const vb_variant *core, vb_matrix x) {
    vb_linear_model model = {.d = x.columns};
    model.m = (int64_t)number();
    model.n_samples = (int64_t)number();
    model.scale = number();
    model.skip = (int64_t)number();
    model.default_encoder = number();
    model.weights = receive();
    model.bias = receive();
    model.directions = receive();
    vb_linear_rows rows = {
        NULL, NULL, doubles(x.rows), doubles(x.rows), doubles(x.rows), calloc((size_t)x.rows, 1)};
    rows.mu = receive();
    rows.logvar = receive();
    vb_linear *plan;
    vb_linear_totals totals = {0};
    require(core->create_linear(&CALL, &model, &plan) == VB_OK);
    require(core->score_linear(&CALL, plan, &x, &rows, &totals) == VB_OK);
    send(rows.mu, x.rows * model.m * 8);
    send(rows.kl, x.rows * 8);
    send(rows.recon, x.rows * 8);
    send(&totals.analytic, 8);
}

/* Each row's importance estimate, its bound by cubature and its fitted centre, and if the network
 * is trainable, the parameters after three steps of Adam. */
static void neural_job(const vb_variant *core, vb_matrix x, int item_size) {
    vb_plan model = {.components = 1};
    model.sizes = receive();
    model.stages = receive();
    model.programs = receive();
    model.layers = receive();
    model.ranges = receive();
    model.terms = receive();
    model.constants = receive();
    model.tables = receive();
    model.fixed = receive();
    model.trainable = number();
    int64_t m = model.sobol_width = model.sizes->m;
    model.prior_mean = model.prior_logvar = model.prior_log_norm = doubles(m);
    model.log_constant = number();
    model.directions = receive();
    int64_t parameter_bytes = (int64_t)number();
    void *parameters = receive();
    char *mu = (char *)doubles(2 * x.rows * m), *logvar = mu + x.rows * m * item_size;
    vb_network *net;
    require(core->create_network(&model, &net) == VB_OK);
    core->write(net, VB_PARAMETERS, parameters);

    vb_rule rule = {VB_IMPORTANCE, 20, 7, VB_SOBOL, 4, 20, NULL};
    double total, *spare = doubles(4 * x.rows);
    vb_scores scores = {.value = doubles(x.rows),
                        .recon = spare,
                        .kl = spare,
                        .ess = spare,
                        .pareto_k = spare,
                        .spread = spare,
                        .without = spare};
    scores.keys = (uint64_t *)doubles(x.rows);
    scores.flags = malloc((size_t)x.rows);
    scores.sums = doubles(3 * m + VB_MAX_CURVE);
    vb_proposal q = {mu, logvar, NULL, NULL};
    require(core->encode(&CALL, net, &x, false, mu) == VB_OK);
    require(core->score(&CALL, net, &x, &q, &rule, &scores) == VB_OK);
    send(scores.value, x.rows * 8);
    rule = (vb_rule){VB_ESTIMATOR_B, 1 + 4 * m, 7, VB_CUBATURE, 1, 1, receive()};
    require(core->score(&CALL, net, &x, &q, &rule, &scores) == VB_OK);
    send(scores.value, x.rows * 8);
    vb_fits fits = {1, mu, receive(), spare, (int64_t *)scores.keys};
    require(core->fit(&CALL, net, &x, 7, &fits) == VB_OK);
    send(mu, x.rows * m * item_size);
    if (!model.trainable) {
        return;
    }

    vb_objective objective = {
        VB_BOUND, {VB_ESTIMATOR_B, 1, 7, VB_SOBOL, 1, 1, NULL}, 1, false, NULL, NULL};
    vb_optimizer optimizer = {true, 1e-3, 0, 0.9, 0.999, 1, 0};
    vb_schedule schedule = {10, 0, 3, 0, true, NULL, 0};
    require(core->train(&CALL, net, &x, &objective, &optimizer, &schedule, &total) == VB_OK);
    core->read(net, VB_PARAMETERS, parameters);
    send(parameters, parameter_bytes);
}

int main(int count, char **arguments) {
    require(count == 3);
    int fastest = 0;
    while (vb_instruction_set(fastest + 1)) {
        fastest++;
    }
    fputs(vb_instruction_set(fastest), stderr);
    bool float64 = strcmp(arguments[2], "float64") == 0;
    const vb_variant *core = vb_variant_for(fastest, float64);
    vb_matrix x = receive_rows();
    if (strcmp(arguments[1], "linear") == 0) {
        linear_job(core, x);
    } else if (strcmp(arguments[1], "neural") == 0) {
        neural_job(core, x, float64 ? 8 : 4);
    } else {
        send((int64_t[]){core->lanes, core->strip_width}, 16);
    }
    return EXIT_SUCCESS;
}
