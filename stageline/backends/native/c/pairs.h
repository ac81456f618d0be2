/* Goes before product.h, whose tiles then take each float for a pair of bfloat16s that are neighbours along the depth. */
#define IN_PAIRS

#if defined(PLAIN_PAIRS) /* what the instructions do, on any processor */
#define PAIR(vector, half) (Vector)((Bits)(vector) << (half ? 0 : 16) & -65536)
#define MULTIPLY_ADD(sums, x, y) sums += PAIR(BROADCAST(x), 0) * PAIR(y, 0) + PAIR(BROADCAST(x), 1) * PAIR(y, 1)
#elif defined(__AVX512BF16__)
#include <immintrin.h>
#define MULTIPLY_ADD(sums, x, y) sums = (Vector)_mm512_dpbf16_ps((__m512)(sums), (__m512bh)BROADCAST(x), (__m512bh)(y))
#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
#include <arm_neon.h>
#define MULTIPLY_ADD(sums, x, y) sums = (Vector)vbfdotq_f32((float32x4_t)(sums), (bfloat16x8_t)BROADCAST(x), (bfloat16x8_t)(y))
#endif

#define Bits int32_t __attribute__((vector_size(4 * LANES)))
#define BROADCAST(x) ((Bits){0} + as_bits(x))
