/* The exact product of two matrices of bytes, less their zeros, on tiles like those for floats.
 *
 * Each 32-bit lane holds a group of neighbours along the depth, and one instruction adds up a group's products.
 * Where the processor does that for four bytes, the zeros are accounted for afterwards. Elsewhere a group is two 16-bit
 * differences, since the instruction for pairs of bytes would saturate. */

typedef int32_t Words __attribute__((vector_size(4 * LANES), aligned(4)));

/* A group's bytes of y are less by SHIFT, if the instruction takes them as signed. */
#if defined(PLAIN_BYTES) /* what VNNI does, on any processor */
enum { GROUP = 4, SHIFT = 128 };
INLINE Words add_groups(Words sums, Words x, Words y) {
    UNROLLED for (int byte = 0; byte < 4; byte++) sums += (x >> 8 * byte & 255) * (y << (24 - 8 * byte) >> 24);
    return sums;
}
#elif LANES == 16 && defined(__AVX512VNNI__)
#include <immintrin.h>
enum { GROUP = 4, SHIFT = 128 };
#define add_groups(sums, x, y) (Words)_mm512_dpbusd_epi32((__m512i)(sums), (__m512i)(x), (__m512i)(y))
#elif LANES == 8 && defined(__AVXVNNI__)
#include <immintrin.h>
enum { GROUP = 4, SHIFT = 128 };
#define add_groups(sums, x, y) (Words)_mm256_dpbusd_avx_epi32((__m256i)(sums), (__m256i)(x), (__m256i)(y))
#elif LANES == 4 && defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
enum { GROUP = 4, SHIFT = 0 };
#define add_groups(sums, x, y) (Words)vdotq_u32((uint32x4_t)(sums), (uint8x16_t)(x), (uint8x16_t)(y))
#elif LANES == 4 && defined(__aarch64__)
#include <arm_neon.h>
enum { GROUP = 2, SHIFT = 0 };
INLINE Words add_groups(Words sums, Words x, Words y) {
    const int16x8_t a = (int16x8_t)x, b = (int16x8_t)y;
    return sums + (Words)vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
}
#elif LANES == 16 && defined(__AVX512BW__)
#include <immintrin.h>
enum { GROUP = 2, SHIFT = 0 };
#define add_groups(sums, x, y) (sums) + (Words)_mm512_madd_epi16((__m512i)(x), (__m512i)(y))
#elif LANES == 8 && defined(__AVX2__)
#include <immintrin.h>
enum { GROUP = 2, SHIFT = 0 };
/* The empty assembly keeps each sum in its register, and the additions in this order. */
INLINE Words add_groups(Words sums, Words x, Words y) {
    sums += (Words)_mm256_madd_epi16((__m256i)x, (__m256i)y);
    __asm__ volatile("" : "+x"(sums));
    return sums;
}
#else
enum { GROUP = 2, SHIFT = 0 };
INLINE Words add_groups(Words sums, Words x, Words y) { return sums + (x << 16 >> 16) * (y << 16 >> 16) + (x >> 16) * (y >> 16); }
#endif

/* A byte xor its `flip` is its number plus `flip`, which is never negative. */
typedef struct { const uint8_t *x, *y; const int32_t *x_zero, *y_zeros; int32_t *z; i64 m, n, k, x_flip, y_flip; } Integers;

enum { ROW_LEAD = DEPTH + LINE, IN_BYTES = GROUP == 4 };

/* A block's packed groups. With groups of bytes, each sum still lacks `rest[column] - zeros[column] * totals[row]`. */
typedef struct { int32_t *panels, zeros[BLOCK_COLUMNS], rest[BLOCK_COLUMNS]; i64 groups, n; } Block;
typedef struct { int32_t words[ROWS][ROW_LEAD], totals[ROWS]; } Rows;

static __attribute__((noinline)) void pack_columns(const Integers *p, i64 at, i64 depth, i64 first, Block *b) {
    const int32_t flip = p->y_flip, x_zero = *p->x_zero + p->x_flip;
    const i64 n = b->n, stride = panel_stride(b->groups);
    int32_t words[BLOCK_COLUMNS] = {0}, totals[BLOCK_COLUMNS] = {0}, *restrict zeros = b->zeros;
    for (i64 j = 0; j < BLOCK_COLUMNS; j++) zeros[j] = j < n ? p->y_zeros[first + j] + flip - SHIFT : 0;
    for (i64 group = 0; group < b->groups; group++) {
        const uint8_t *rows[GROUP];
        int32_t kept[GROUP]; /* of each row's bits. Those beyond the depth are zeros. */
        UNROLLED for (int r = 0; r < GROUP; r++) {
            rows[r] = p->y + (at + least(group * GROUP + r, depth - 1)) * p->n + first;
            kept[r] = -(group * GROUP + r < depth);
        }
        _Pragma("omp simd simdlen(16)") for (i64 j = 0; j < n; j++) {
            uint32_t word = 0;
            UNROLLED for (int r = 0; r < GROUP; r++) {
                const int32_t number = ((rows[r][j] ^ flip) - (IN_BYTES ? SHIFT : zeros[j])) & kept[r];
                word |= (uint32_t)(number & (IN_BYTES ? 0xFF : 0xFFFF)) << r * (32 / GROUP);
                if (IN_BYTES) totals[j] += number;
            }
            words[j] = word;
        }
        for (i64 j = 0; j < n; j += COLUMNS) __builtin_memcpy(b->panels + j / COLUMNS * stride + group * COLUMNS, words + j, 4 * COLUMNS);
    }
    for (i64 j = 0; j < BLOCK_COLUMNS; j++) b->rest[j] = x_zero * ((int32_t)depth * zeros[j] - totals[j]);
}

static __attribute__((noinline)) void pack_row(const Integers *p, const uint8_t *restrict x, i64 depth, int32_t *words, int32_t *total) {
    const uint8_t flip = p->x_flip;
    const int16_t zero = *p->x_zero + flip;
    int32_t sum = 0;
    words[(depth - 1) / GROUP] = 0;
    for (i64 j = 0; j < depth; j++)
        if (IN_BYTES) sum += ((uint8_t *)words)[j] = x[j] ^ flip;
        else ((int16_t *)words)[j] = (x[j] ^ flip) - zero;
    *total = sum;
}

static __attribute__((noinline)) void integer_tile(const Rows *x, const Block *b, i64 j, int adds, int32_t *z, i64 lead) {
    const int32_t *panel = b->panels + j / COLUMNS * panel_stride(b->groups);
    Words sums[ROWS][VECTORS] = {0};
    UNROLLED for (int i = 0; i < ROWS; i++)
        UNROLLED for (int c = 0; c < COLUMNS; c += LINE) __builtin_prefetch(z + i * lead + c, 1);
    _Pragma("GCC unroll 2") for (const int32_t *word = x->words[0], *end = word + b->groups; word < end; word++, panel += COLUMNS)
        UNROLLED for (int i = 0; i < ROWS; i++) {
            const Words each = (Words){0} + word[i * ROW_LEAD];
            UNROLLED for (int v = 0; v < VECTORS; v++) sums[i][v] = add_groups(sums[i][v], each, ((const Words *)panel)[v]);
        }
    UNROLLED for (int i = 0; i < ROWS; i++)
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            Words sum = sums[i][v], *to = (Words *)(z + i * lead) + v;
            if (IN_BYTES) sum += ((const Words *)(b->rest + j))[v] - ((const Words *)(b->zeros + j))[v] * x->totals[i];
            *to = adds ? *to + sum : sum;
        }
}

/* Up to a tile's rows against a whole block. What fills no tile goes through a copy. */
static void integer_tiles(const Rows *x, i64 rows, const Block *b, int adds, int32_t *z, i64 lead) {
    for (i64 j = 0; j < b->n; j += COLUMNS) {
        int32_t edge[ROWS][COLUMNS];
        const int whole = rows == ROWS && j + COLUMNS <= b->n;
        integer_tile(x, b, j, adds && whole, whole ? z + j : edge[0], whole ? lead : COLUMNS);
        for (i64 i = 0; !whole && i < rows; i++)
            for (i64 c = 0; c < least(COLUMNS, b->n - j); c++) z[i * lead + j + c] = edge[i][c] + (adds ? z[i * lead + j + c] : 0);
    }
}

KERNEL(integer_product) {
    const Integers *p = (const Integers *)a;
    const i64 by_rows = p->m >= least(p->n, 128 * share->threads), length = by_rows ? p->m : p->n;
    const i64 begin = border(length, by_rows ? ROWS : COLUMNS, share->thread, share->threads);
    const i64 end = border(length, by_rows ? ROWS : COLUMNS, share->thread + 1, share->threads);
    const i64 top = by_rows ? begin : 0, bottom = by_rows ? end : p->m, first = by_rows ? 0 : begin, stop = by_rows ? p->n : end;
    if (begin == end) return 0;
    const i64 deep = even_part(p->k, DEPTH * GROUP, 64), wide = even_part(stop - first, BLOCK_COLUMNS, COLUMNS);
    Block b = {workspace(share, share->thread)};
    Rows x __attribute__((aligned(64))) = {0};
    for (i64 j = first; j < stop; j += wide)
        for (i64 at = 0; at < p->k; at += deep) {
            const i64 depth = least(deep, p->k - at);
            b.groups = (depth + GROUP - 1) / GROUP, b.n = least(wide, stop - j);
            pack_columns(p, at, depth, j, &b);
            for (i64 i = top; i < bottom; i += ROWS) {
                const i64 rows = least(ROWS, bottom - i);
                for (i64 r = 0; r < rows; r++) pack_row(p, p->x + (i + r) * p->k + at, depth, x.words[r], x.totals + r);
                integer_tiles(&x, rows, &b, at > 0, p->z + i * p->n + j, p->n);
            }
        }
    return 0;
}
