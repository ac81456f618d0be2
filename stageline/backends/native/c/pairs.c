/* The product of floats that were rounded to bfloat16. Packing drops their lower halves, which are zeros. */

INLINE uint32_t paired(uint32_t first, uint32_t second) { return first >> 16 | (second & 0xFFFF0000); }

/* `depth` rows of `width` become half as many, in place. */
INLINE void pair_rows(float *floats, i64 depth, const int width) {
    uint32_t *rows = (uint32_t *)floats, words[COLUMNS > ROWS ? COLUMNS : ROWS];
    for (i64 p = 0; p < depth; p += 2) {
        const uint32_t *first = rows + p * width, *second = p + 1 < depth ? first + width : first, kept = -(p + 1 < depth);
        for (int j = 0; j < width; j++) words[j] = paired(first[j], second[j] & kept);
        __builtin_memcpy(rows + p / 2 * width, words, width * sizeof(float));
    }
}

static void pair_columns(const uint32_t *restrict row, i64 depth, uint32_t *restrict to) {
    for (i64 p = 0; p < depth / 2; p++) to[p] = paired(row[2 * p], row[2 * p + 1]);
    if (depth % 2) to[depth / 2] = paired(row[depth - 1], 0);
}

/* As `tiled_product`, in the same room. */
static void paired_product(i64 m, i64 n, i64 k, Matrix x, Matrix y, Start start, Matrix z, float *room) {
    const i64 deep = even_part(k, DEPTH, 1), wide = even_part(n, BLOCK_COLUMNS, COLUMNS), tall = even_part(m, BLOCK_ROWS, ROWS);
    float *runs = room + wide / COLUMNS * panel_stride(deep);
    for (i64 i = 0; i < m; i += tall)
        for (i64 p = 0; p < k; p += deep) {
            const i64 rows = least(tall, m - i), depth = least(deep, k - p), pairs = (depth + 1) / 2;
            const i64 lead = x.transposed ? ROWS : pairs | 1, next = x.transposed ? depth * ROWS + LINE : ROWS * lead;
            if (x.transposed) pack_rows(from(x, i, p), rows, depth, runs, next);
            for (i64 r = 0; x.transposed && r < rows; r += ROWS) pair_rows(runs + r / ROWS * next, depth, ROWS);
            for (i64 r = 0; !x.transposed && r < rows; r++) pair_columns((uint32_t *)from(x, i + r, p).data, depth, (uint32_t *)runs + r * lead);
            for (i64 j = 0; j < n; j += wide) {
                Panels block = pack(from(y, p, j), depth, least(wide, n - j), room);
                for (i64 c = 0; c < block.n; c += COLUMNS) pair_rows(room + c / COLUMNS * block.stride, depth, COLUMNS);
                block.depth = pairs;
                packed_product(rows, (Matrix){runs, lead, x.transposed}, next, block, moved(p ? (Start){z.data, z.lead} : start, i, j),
                               from(z, i, j), &(Ahead){0}, &(Ahead){0});
            }
        }
}
