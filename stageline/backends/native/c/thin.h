/* A few rows times a matrix that is larger than the second cache and is not packed, such as a decoder's table of tokens.
 * Packing would cost more than the product, so y is read once, as it lies. The sums' order differs from the tiles'. */

enum { THIN_ROWS = 8, THIN_LEAST = 1 << 22, STREAMS = 8, STRETCH = 2048 };

INLINE int is_thin(i64 m, i64 n, i64 k, Matrix x, Matrix z) {
    return m <= THIN_ROWS && n * k >= (m == 1 ? THIN_LEAST / 32 : THIN_LEAST) && !x.transposed && !z.transposed;
}

/* One row against `count` columns of a transposed y, each of which is contiguous. */
INLINE void add_dots(const int count, i64 k, const float *x, const float *y, i64 lead, float *z) {
    Vector sums[STREAMS] = {0};
    i64 whole = k / LANES * LANES;
    for (i64 p = 0; p < whole; p += LANES)
        UNROLLED for (int c = 0; c < count; c++) {
            __builtin_prefetch(y + (count + c) * lead + p, 0, 2);
            sums[c] += *(const Vector *)(x + p) * *(const Vector *)(y + c * lead + p);
        }
    UNROLLED for (int c = 0; c < count; c++) {
        float total = 0, lanes[LANES];
        *(Vector *)lanes = sums[c];
        _Pragma("omp simd reduction(+ : total)") for (int lane = 0; lane < LANES; lane++) total += lanes[lane];
        for (i64 p = whole; p < k; p++) total += x[p] * y[c * lead + p];
        z[c] += total;
    }
}

/* Adds multiples of `count` of y's rows to one row of z. */
INLINE void add_multiples(const int count, i64 n, const float *x, const float *restrict y, i64 lead, float *restrict z) {
    for (i64 j = 0; j < n; j++) {
        float total = 0;
        UNROLLED for (int c = 0; c < count; c++) total += x[c] * y[c * lead + j];
        z[j] += total;
    }
}

/* z = x y + start */
static __attribute__((noinline)) void thin_product(i64 m, i64 n, i64 k, Matrix x, Matrix y, Start start, Matrix z) {
    for (i64 i = 0; i < m; i++)
        for (i64 j = 0; j < n; j++) z.data[i * z.lead + j] = start.data ? start.data[i * start.lead + j] : 0;
    for (i64 j = 0, count; y.transposed && j < n; j += count) {
        count = j + STREAMS <= n ? STREAMS : 1;
        for (i64 i = 0; i < m; i++) {
            const float *row = from(x, i, 0).data, *columns = from(y, 0, j).data;
            if (count == 1) add_dots(1, k, row, columns, y.lead, from(z, i, j).data);
            else add_dots(STREAMS, k, row, columns, y.lead, from(z, i, j).data);
        }
    }
    for (i64 p = 0, count; !y.transposed && p < k; p += count) {
        count = p + STREAMS <= k ? STREAMS : 1;
        for (i64 j = 0; j < n; j += STRETCH)
            for (i64 i = 0; i < m; i++) {
                const float *factors = from(x, i, p).data, *rows = from(y, p, j).data;
                if (count == 1) add_multiples(1, least(STRETCH, n - j), factors, rows, y.lead, from(z, i, j).data);
                else add_multiples(STREAMS, least(STRETCH, n - j), factors, rows, y.lead, from(z, i, j).data);
            }
    }
}
