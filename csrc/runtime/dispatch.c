/* Chooses among the compiled variants by what the CPU and the operating system support. */
#include "vaeber.h"

#include <stddef.h>

typedef struct {
    const char *name;
    const vb_variant *float32, *float64;
} instruction_set;

extern const vb_variant vb_baseline_32, vb_baseline_64;

#ifdef VB_X86_VARIANTS
extern const vb_variant vb_avx2_32, vb_avx2_64, vb_avx512_32, vb_avx512_64;

static const instruction_set sets[] = {
    {"baseline", &vb_baseline_32, &vb_baseline_64},
    {"avx2", &vb_avx2_32, &vb_avx2_64},
    {"avx512", &vb_avx512_32, &vb_avx512_64},
};

static int supported_sets(void) {
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) {
        return 1;
    }
    bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                  __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
    return avx512 ? 3 : 2;
}
#else
#ifdef __aarch64__
#define BASELINE_NAME "neon" /* every 64-bit Arm CPU has it */
#else
#define BASELINE_NAME "baseline"
#endif
static const instruction_set sets[] = {{BASELINE_NAME, &vb_baseline_32, &vb_baseline_64}};

static int supported_sets(void) {
    return 1;
}
#endif

const char *vb_instruction_set(int index) {
    return index < supported_sets() ? sets[index].name : NULL;
}

const vb_variant *vb_variant_for(int index, bool float64) {
    return float64 ? sets[index].float64 : sets[index].float32;
}
