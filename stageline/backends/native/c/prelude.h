/* What every kernel starts with. The functions are free of branches, so that loops over them vectorise. */
#include <stdint.h>

typedef int64_t i64;
#define INLINE static inline __attribute__((always_inline))

/* One thread's part in a call. */
typedef struct {
    i64 thread, threads;
    char *workspaces; /* each thread's is `workspace_bytes` after the last */
    i64 workspace_bytes;
    i64 bad_index; /* set by a kernel that returns 1 */
} Share;

#define KERNEL(name) int name(const i64 *restrict a, Share *restrict share)

INLINE void *workspace(const Share *share, i64 thread) { return share->workspaces + thread * share->workspace_bytes; }
INLINE i64 least(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 most(i64 a, i64 b) { return a > b ? a : b; }

/* Where part number `part` of `count` items starts, when parts are multiples of `grain`. */
INLINE i64 border(i64 count, i64 grain, i64 part, i64 parts) {
    return least(count, (count + grain - 1) / grain * part / parts * grain);
}

INLINE float as_float(int32_t bits) { union { int32_t i; float f; } u = {bits}; return u.f; }
INLINE int32_t as_bits(float x) { union { float f; int32_t i; } u = {x}; return u.i; }
INLINE double as_double(i64 bits) { union { i64 i; double f; } u = {bits}; return u.f; }

/* Narrow floats, as their bits. Rounding is to the nearest, and to the even one of two. */
INLINE uint16_t to_bfloat16(float x) {
    uint32_t bits = as_bits(x);
    return x != x ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

INLINE float from_bfloat16(uint16_t x) { return as_float((uint32_t)x << 16); }

/* Below 2^-14 float16 counts in steps of 2^-24, as float32 does between 1/2 and 1. */
INLINE uint16_t to_float16(float x) {
    float size = __builtin_fabsf(x);
    uint32_t bits = as_bits(size), small = as_bits(size + 0.5f) - as_bits(0.5f);
    uint32_t usual = (bits - (112u << 23) + 0xFFF + (bits >> 13 & 1)) >> 13;
    uint32_t y = size < 0x1p-14f ? small : size < 65536.f ? usual : x != x ? 0x7E00 : 0x7C00;
    return y | ((uint32_t)as_bits(x) >> 16 & 0x8000);
}

INLINE float from_float16(uint16_t x) {
    int32_t size = x & 0x7FFF, usual = (size << 13) + (size < 0x7C00 ? 112 << 23 : 224 << 23);
    return as_float((size < 0x400 ? as_bits(size * 0x1p-24f) : usual) | (uint32_t)(x & 0x8000) << 16);
}

/* exp(x) = 2^n exp(r) for |r| <= ln(2) / 2. What would be denormal is 0, and NaN stays NaN.
 * The polynomials here are minimax fits to the relative error. */
INLINE float exp_of_remainder(float x, float n) {
    float r = x - n * 0.693145752f - n * 1.42860677e-6f;
    float p = 0.49999994f + r * (0.166665196f + r * (0.0416683927f + r * (0.00836878084f + r * 0.00138144661f)));
    return 1.f + (r + r * r * p);
}

/* n is added to the exponent's bits, as 2^n itself may be out of range. */
INLINE float exp_float(float x) {
    float shifted = x * 1.44269504f + 12582912.f; /* adding 1.5 * 2^23 rounds */
    float y = as_float(as_bits(exp_of_remainder(x, shifted - 12582912.f)) + ((uint32_t)as_bits(shifted) << 23));
    y = x < -87.3365f ? 0.f : y;
    return x <= 88.7228317f ? y : x + __builtin_inff();
}

/* The same for x <= 0, in fewer steps. */
INLINE float exp_of_negative(float x) {
    float shifted = x * 1.44269504f + 12583039.f; /* with the exponent's bias added */
    float y = exp_of_remainder(x, shifted - 12583039.f) * as_float((uint32_t)as_bits(shifted) << 23);
    return x < -87.3f ? 0.f : y;
}

/* log(x) = n ln(2) + 2 atanh((m - 1) / (m + 1)) for m within a factor of sqrt(2) from 1. */
INLINE float log_float(float x) {
    int32_t n = (as_bits(x) - as_bits(0.70710678f)) >> 23;
    float m = as_float(as_bits(x) - (n << 23)), s = (m - 1.f) / (m + 1.f), t = s * s;
    float y = n * 0.693147181f + s * (2.f + t * (2.f / 3 + t * (2.f / 5 + t * (2.f / 7 + t * (2.f / 9)))));
    y = x < __builtin_inff() ? y : x;
    y = x == 0.f ? -__builtin_inff() : y;
    return x < 0.f ? __builtin_nanf("") : y;
}

/* `y`, held to [-1, 1], and exactly 1 or -1 once |x| is beyond `limit`. */
INLINE float saturate(float y, float x, float limit) {
    float size = __builtin_fabsf(x) > limit ? 1.f : __builtin_fabsf(y);
    return __builtin_copysignf(size > 1.f ? 1.f : size, x);
}

INLINE float erf_float(float x) {
    float t = x * x;
    float p = 1.12837911f + t * (0.190405086f + t * (0.0527485535f + t * (0.00376556232f + t * (0.000284882291f + t * 2.05010747e-6f))));
    float q = 1.f + t * (0.502074838f + t * (0.114108548f + t * (0.0149691049f + t * (0.00116252387f + t * 3.80919046e-5f))));
    return saturate(x * p / q, x, 3.92f);
}

INLINE float tanh_float(float x) {
    float t = x * x;
    float p = 1.f + t * (0.133797169f + t * (0.00349403406f + t * (2.05834713e-5f + t * 1.33190587e-8f)));
    float q = 1.f + t * (0.467130333f + t * (0.025871072f + t * (0.000328309194f + t * 7.76201432e-7f)));
    return saturate(x * p / q, x, 9.02f);
}

#define exp_double __builtin_exp
#define log_double __builtin_log
#define erf_double __builtin_erf
#define tanh_double __builtin_tanh

/* The hash that `ops/random.py` spells in ONNX operators. */
INLINE uint32_t scramble(uint32_t bits, uint32_t salt) {
    bits = (bits ^ bits >> 16) * 0x21F0AAADu ^ salt;
    bits = (bits ^ bits >> 15) * 0x735A2D97u;
    return bits ^ bits >> 15;
}

typedef struct { uint32_t start, salt; } Stream;

INLINE Stream open_stream(const uint32_t *key, uint32_t stream) {
    return (Stream){scramble(key[0] + stream, key[1]), scramble(key[1] + stream, key[0])};
}

INLINE uint32_t random_bits(Stream stream, uint32_t element) { return scramble(element + stream.start, stream.salt); }
