/* Floats times a quantised matrix. A block of that becomes floats just before it is packed, so it is never held whole. */

typedef struct {
    const float *x;
    const uint8_t *codes;
    const float *scales, *zeros;
    Start start;
    float *z;
    i64 m, rows, columns, transposed, bits, flip; /* a byte xor `flip` is its code plus `flip` */
    i64 lead, block_rows, block_columns, blocks_across, zero_step;
} Quantised;

enum { FEW = 4, STRIP = 1024, SLACK = 16 };

typedef float Eight __attribute__((vector_size(32), aligned(4)));
typedef int32_t Codes __attribute__((vector_size(32)));

/* Eight codes at a time, so it may write up to seven floats too many. */
INLINE void spread(const int bits, const uint8_t *codes, i64 n, float zero, float scale, float *to) {
    for (i64 j = 0; j < n; j += 8, codes += bits) {
        int32_t word = 0;
        __builtin_memcpy(&word, codes, bits);
        Codes each = ((Codes){0} + word) >> ((Codes){0, 1, 2, 3, 4, 5, 6, 7} * bits) & ((1 << bits) - 1);
        *(Eight *)(to + j) = (__builtin_convertvector(each, Eight) - zero) * scale;
    }
}

/* `n` elements of a row, from a column that is a multiple of 8. */
static __attribute__((noinline)) void dequantise(const Quantised *p, i64 row, i64 column, i64 n, float *restrict to) {
    const i64 size = p->block_columns, bits = p->bits, first = (uint32_t)row / (uint32_t)p->block_rows * p->blocks_across;
    const uint8_t *restrict codes = p->codes + row * p->lead + column * bits / 8, flip = p->flip;
    const float *scales = p->scales + first, *zeros = p->zeros + first * p->zero_step;
    if (size == 1) {
        for (i64 j = 0; j < n; j++) to[j] = ((codes[j] ^ flip) - flip - zeros[column + j]) * scales[column + j];
        return;
    }
    for (i64 block = (uint32_t)column / (uint32_t)size, done = 0, count; done < n; done += count, block++) {
        const float zero = zeros[block * p->zero_step] + flip, scale = scales[block];
        count = least((block + 1) * size - column, n) - done;
        if (bits == 4) spread(4, codes + done / 2, count, zero, scale, to + done);
        else if (bits == 2) spread(2, codes + done / 4, count, zero, scale, to + done);
        else for (i64 j = done; j < done + count; j++) to[j] = ((codes[j] ^ flip) - zero) * scale;
    }
}

/* The factor's rows from `at` and its columns from `first`, as `pack` leaves them. */
static Panels dequantised_panels(const Quantised *p, i64 at, i64 depth, i64 first, i64 n, float *panels) {
    const i64 stride = panel_stride(depth);
    float *floats = panels + BLOCK_COLUMNS / COLUMNS * panel_stride(DEPTH);
    for (i64 j = 0; p->transposed && j < n; j += COLUMNS) {
        for (i64 c = 0; c < least(COLUMNS, n - j); c++) dequantise(p, first + j + c, at, depth, floats + c * (DEPTH + SLACK));
        pack((Matrix){floats, DEPTH + SLACK, 1}, depth, least(COLUMNS, n - j), panels + j / COLUMNS * stride);
    }
    if (!p->transposed) __builtin_memset(floats, 0, BLOCK_COLUMNS * sizeof(float));
    for (i64 k = 0; !p->transposed && k < depth; k++) {
        dequantise(p, at + k, first, n, floats);
        for (i64 j = 0; j < n; j += COLUMNS) __builtin_memcpy(panels + j / COLUMNS * stride + k * COLUMNS, floats + j, COLUMNS * sizeof(float));
    }
    return (Panels){panels, depth, n, stride};
}

/* Packing would take longer than a product with so few rows. */
static void few_rows(const Quantised *p, i64 first, i64 stop, Matrix x, Matrix z) {
    float floats[FEW][STRIP + SLACK] __attribute__((aligned(64)));
    const i64 top = p->transposed ? first : 0, bottom = p->transposed ? stop : p->rows;
    const i64 left = p->transposed ? 0 : first, right = p->transposed ? p->columns : stop;
    for (i64 i = 0; i < p->m; i++)
        for (i64 j = first; j < stop; j++) from(z, i, j).data[0] = p->start.data ? p->start.data[i * p->start.lead + j] : 0;
    for (i64 row = top, count; row < bottom; row += count) {
        count = row + FEW <= bottom ? FEW : 1;
        for (i64 column = left; column < right; column += STRIP) {
            const i64 n = least(STRIP, right - column);
            for (i64 r = 0; r < count; r++) dequantise(p, row + r, column, n, floats[r]);
            for (i64 i = 0; i < p->m; i++) {
                const float *factors = from(x, i, p->transposed ? column : row).data;
                float *sums = from(z, i, p->transposed ? row : column).data;
#define ADD_WITH(function)                                                      \
    if (count == 1) function(1, n, factors, floats[0], STRIP + SLACK, sums);    \
    else function(FEW, n, factors, floats[0], STRIP + SLACK, sums);
                if (p->transposed) { ADD_WITH(add_dots) } else { ADD_WITH(add_multiples) }
            }
        }
    }
}

KERNEL(dequantising) {
    const Quantised *p = (const Quantised *)a;
    const i64 k = p->transposed ? p->columns : p->rows, n = p->transposed ? p->rows : p->columns;
    const i64 by_rows = p->m > FEW && p->m >= least(n, 512 * share->threads), length = by_rows ? p->m : n;
    const i64 begin = border(length, by_rows ? ROWS : COLUMNS, share->thread, share->threads);
    const i64 end = border(length, by_rows ? ROWS : COLUMNS, share->thread + 1, share->threads);
    const i64 top = by_rows ? begin : 0, bottom = by_rows ? end : p->m, first = by_rows ? 0 : begin, stop = by_rows ? n : end;
    const Matrix x = {(float *)p->x, k}, z = {p->z, n};
    if (begin == end) return 0;
    if (p->m <= FEW) return few_rows(p, first, stop, x, z), 0;
    const i64 deep = even_part(k, DEPTH, LINE), wide = even_part(stop - first, BLOCK_COLUMNS, COLUMNS);
    const i64 tall = even_part(bottom - top, BLOCK_ROWS, ROWS);
    for (i64 i = top; i < bottom; i += tall)
        for (i64 at = 0; at < k; at += deep)
            for (i64 j = first; j < stop; j += wide) {
                const Panels y = dequantised_panels(p, at, least(deep, k - at), j, least(wide, stop - j), workspace(share, share->thread));
                const Start start = moved(at ? (Start){z.data, n} : p->start, i, j);
                packed_product(least(tall, bottom - i), from(x, i, at), ROWS * k, y, start, from(z, i, j), &(Ahead){0}, &(Ahead){0});
            }
    return 0;
}
