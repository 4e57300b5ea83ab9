/* Runs a kernel's threads, and the instructions that only a GPU has, as the PTX manual defines them. */
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

enum { GROUP = 256, WARP = 32, STACK = 1 << 16 };
enum state { AT_BARRIER, AT_SHUFFLE, FINISHED };
enum fault { NONE, DIVERGED, MISALIGNED };
enum access { LOAD, STORE, SHARED };
typedef void (*kernel)(uint32_t group, uint32_t thread, void **arguments);
typedef struct { int64_t address, size, site, is_store, thread; } record;

static ucontext_t scheduler, contexts[GROUP];
static char stacks[GROUP][STACK];
static enum state states[GROUP];
static uint32_t offered[GROUP], taken[GROUP];
static kernel code;
static void **arguments;
static int group, thread;
static enum fault fault;
static record *next_record, *log_end;
static int64_t earlier_threads;

void fake_log(record *log, uint64_t length) { next_record = log, log_end = log + length; }

void fake_access(int64_t address, int size, int alignment, int site, enum access kind) {
    if (address % alignment) fault = MISALIGNED;
    if (kind != SHARED && next_record < log_end)
        *next_record++ = (record){address, size, site, kind, earlier_threads + group * GROUP + thread};
}

static void stop(enum state state) {
    states[thread] = state;
    swapcontext(&contexts[thread], &scheduler);
}

void fake_barrier(void) { stop(AT_BARRIER); }

static void start(void) {
    code(group, thread, arguments);
    stop(FINISHED);
}

/* A warp runs on by itself through its shuffles, so that none of them can stand in for a barrier. */
static enum state run_warp(int first) {
    do {
        for (thread = first + WARP; thread-- > first;) swapcontext(&scheduler, &contexts[thread]);
        for (int other = first; other < first + WARP; other++)
            if (states[other] != states[first]) fault = DIVERGED;
        memcpy(taken + first, offered + first, WARP * sizeof *taken);
    } while (states[first] == AT_SHUFFLE && !fault);
    return states[first];
}

/* Groups, warps and threads run last to first. Unless they `wait` for others, each runs to its end. */
enum fault fake_launch(kernel given, int groups, void **given_arguments, int wait) {
    code = given, arguments = given_arguments, fault = NONE;
    for (group = groups; group-- && !fault;) {
        for (thread = GROUP; thread--;) {
            if (!wait) {
                code(group, thread, arguments);
                continue;
            }
            getcontext(&contexts[thread]);
            contexts[thread].uc_stack = (stack_t){.ss_sp = stacks[thread], .ss_size = STACK};
            makecontext(&contexts[thread], start, 0);
        }
        for (int finished = !wait; !finished && !fault;) {
            for (int first = GROUP - WARP; first >= 0; first -= WARP)
                finished += run_warp(first) == FINISHED;
            if (finished % (GROUP / WARP)) fault = DIVERGED;
        }
    }
    earlier_threads += (int64_t)groups * GROUP;
    return fault;
}

/* shfl.sync.bfly.b32 */
uint32_t ptx_shfl_sync_bfly_i32(uint32_t members, uint32_t a, uint32_t b, uint32_t c) {
    if (members != UINT32_MAX) abort();
    offered[thread] = a;
    stop(AT_SHUFFLE);
    int lane = thread % WARP, segment = c >> 8 & 31, source = lane ^ (b & 31);
    int last = (lane & segment) | (c & 31 & ~segment);
    return taken[thread - lane + (source <= last ? source : lane)];
}

typedef struct {
    int exponent_bits, fraction_bits;
    uint32_t greatest, infinity, nan; /* Codes, or 0 where the format has none. */
} format;

static const format f32 = {8, 23, 0x7F7FFFFF, 0x7F800000, 0x7FFFFFFF};
static const format f16 = {5, 10, 0x7BFF, 0x7C00, 0x7FFF}, bf16 = {8, 7, 0x7F7F, 0x7F80, 0x7FFF};
static const format e5m2 = {5, 2, 0x7B, 0x7C, 0x7F}, e4m3 = {4, 3, 0x7E, 0, 0x7F};
static const format e3m2 = {3, 2, 0x1F}, e2m3 = {2, 3, 0x1F}, e2m1 = {2, 1, 0x7};
enum rounding { RN, RZ, RN_SATFINITE };

static uint32_t sign_bit(format f) { return 1u << (f.exponent_bits + f.fraction_bits); }

/* What a code would be worth if the format had no infinity and no NaN. */
static double magnitude(format f, uint32_t code) {
    int exponent = code >> f.fraction_bits, bias = (1 << (f.exponent_bits - 1)) - 1;
    uint32_t one = 1u << f.fraction_bits, fraction = code % one;
    return ldexp(exponent ? one + fraction : 2 * fraction, exponent - bias - f.fraction_bits);
}

static double value(format f, uint32_t code) {
    uint32_t rest = code % sign_bit(f);
    double size = rest <= f.greatest ? magnitude(f, rest) : rest == f.infinity ? INFINITY : NAN;
    return code & sign_bit(f) ? -size : size;
}

/* Finds the two codes around x by bisection, and takes the one that the rounding asks for. */
static uint32_t convert(format f, double x, enum rounding rounding) {
    if (isnan(x)) return f.nan ? f.nan : f.greatest;
    uint32_t low = 0, high = f.greatest + 1, sign = signbit(x) ? sign_bit(f) : 0;
    if (isinf(x)) return sign | (rounding == RN_SATFINITE ? f.greatest : f.infinity);
    while (high - low > 1) {
        uint32_t middle = low + (high - low) / 2;
        *(magnitude(f, middle) <= fabs(x) ? &low : &high) = middle;
    }
    double tie = (magnitude(f, low) + magnitude(f, high)) / 2;
    int goes_up = rounding != RZ && (fabs(x) > tie || (fabs(x) == tie && low % 2));
    if (rounding == RN_SATFINITE && low == f.greatest) goes_up = 0;
    return sign | (goes_up ? high : low);
}

/* max.NaN and min.NaN, for which +0 is above -0. */
static uint32_t extremum(format f, uint32_t a, uint32_t b, int greatest) {
    double x = value(f, a), y = value(f, b);
    if (isnan(x) || isnan(y)) return f.nan;
    return (x == y ? !signbit(x) : x > y) == greatest ? a : b;
}

/* cvt from two float32: the first goes into the upper field. */
#define ENCODE(name, f, field, rounding)                                                           \
    uint32_t ptx_##name(uint32_t a, uint32_t b) {                                                  \
        return convert(f, value(f32, a), rounding) << field | convert(f, value(f32, b), rounding); \
    }
/* cvt to f16x2. The bits of a field above its code must be 0. */
#define DECODE(f, field)                                                                           \
    uint32_t ptx_##f##x2_to_f16x2_rn(uint32_t a) {                                                 \
        uint32_t upper = a >> field, lower = a % (1 << field);                                     \
        if ((upper | lower) >= 2 * sign_bit(f)) abort();                                           \
        return convert(f16, value(f, upper), RN) << 16 | convert(f16, value(f, lower), RN);        \
    }
/* These work on each half of a register alike. A double holds the product exactly. */
#define ARITHMETIC(f)                                                                              \
    uint32_t ptx_maximum_##f(uint32_t a, uint32_t b) { return extremum(f, a, b, 1); }              \
    uint32_t ptx_minimum_##f(uint32_t a, uint32_t b) { return extremum(f, a, b, 0); }              \
    uint32_t ptx_mul_##f(uint32_t a, uint32_t b) { return convert(f, value(f, a) * value(f, b), RN); }

ENCODE(ff2f16x2_rn, f16, 16, RN)
ENCODE(ff2f16x2_rz, f16, 16, RZ)
ENCODE(ff2bf16x2_rn, bf16, 16, RN)
ENCODE(ff2bf16x2_rz, bf16, 16, RZ)
ENCODE(ff_to_e4m3x2_rn, e4m3, 8, RN_SATFINITE)
ENCODE(ff_to_e5m2x2_rn, e5m2, 8, RN_SATFINITE)
ENCODE(ff_to_e2m3x2_rn_satfinite, e2m3, 8, RN_SATFINITE)
ENCODE(ff_to_e3m2x2_rn_satfinite, e3m2, 8, RN_SATFINITE)
ENCODE(ff_to_e2m1x2_rn_satfinite, e2m1, 4, RN_SATFINITE)
DECODE(e4m3, 8)
DECODE(e2m3, 8)
DECODE(e3m2, 8)
DECODE(e2m1, 4)
ARITHMETIC(f16)
ARITHMETIC(bf16)
ARITHMETIC(f32)
