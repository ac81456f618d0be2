/* z = x y, z += x y or z = x y + addend, for each entry of a batch. Threads share out entries, rows or columns. */

typedef struct { i64 size, x, y, z, addend; } Axis;

typedef struct {
    Gemm *gemm; /* or null, for our own tiles */
    i64 m, n, k, accumulate;
    i64 packed; /* whether y is stored as panels of its whole depth */
    Matrix x, y, z;
    const real *addend;
    i64 addend_row, addend_column, rank;
    Axis batch[];
} Arguments;

static void fill(const Arguments *p, const real *addend, Matrix z, i64 m, i64 n) {
    for (i64 i = 0; i < m; i++) {
        const real *restrict source = addend + i * p->addend_row;
        real *restrict target = z.data + i * z.lead;
        if (p->addend_column == 1)
            for (i64 j = 0; j < n; j++) target[j] = source[j];
        else
            for (i64 j = 0; j < n; j++) target[j] = source[j * p->addend_column];
    }
}

static void piece(const Arguments *p, i64 entry, i64 row, i64 m, i64 column, i64 n, void *room) {
    if (!m || !n) return;
    Matrix x = from(p->x, row, 0), y = from(p->y, 0, column), z = from(p->z, row, column);
    i64 addend = row * p->addend_row + column * p->addend_column;
    for (i64 axis = p->rank - 1; axis >= 0; entry /= p->batch[axis--].size) {
        Axis along = p->batch[axis];
        i64 i = entry % along.size;
        x.data += i * along.x, y.data += i * along.y, z.data += i * along.z, addend += i * along.addend;
    }
    int tiled = !p->gemm, direct = tiled && p->addend_column == 1;
    if (p->addend && !direct) fill(p, p->addend + addend, z, m, n);
#ifdef LANES
    if (tiled) {
        Start start = {p->accumulate || p->addend ? z.data : 0, z.lead};
        if (p->addend && direct) start = (Start){p->addend + addend, p->addend_row};
#ifdef IN_PAIRS
        if (z.transposed) paired_product(n, m, p->k, flip(y), flip(x), start, flip(z), room);
        else paired_product(m, n, p->k, x, y, start, z, room);
#else
        if (p->packed) y.data = p->y.data + column * p->k;
        if (!p->packed && is_thin(p->m, p->n, p->k, x, z)) thin_product(m, n, p->k, x, y, start, z);
        else if (z.transposed) tiled_product(n, m, p->k, flip(y), flip(x), 0, start, flip(z), room);
        else tiled_product(m, n, p->k, x, y, p->packed, start, z, room);
#endif
        return;
    }
#endif
    product(p->gemm, m, n, p->k, 1, x, y, p->accumulate || p->addend, z);
}

KERNEL(matmul) {
    const Arguments *p = (const Arguments *)a;
    i64 entries = 1;
    for (i64 axis = 0; axis < p->rank; axis++) entries *= p->batch[axis].size;
    i64 parts = entries % share->threads && entries < 4 * share->threads ? share->threads : 1;
    /* Each thread packs all of y if they share out rows. But rows are what it wrote last, and still has in its cache. */
    i64 by_rows = p->m >= least(p->n, 512 * parts), length = by_rows ? p->m : p->n, grain = by_rows ? 2 : p->packed ? 64 : 16;
    i64 first = border(entries * parts, 1, share->thread, share->threads);
    i64 last = border(entries * parts, 1, share->thread + 1, share->threads);
    for (i64 task = first; task < last; task++) {
        i64 begin = border(length, grain, task % parts, parts), count = border(length, grain, task % parts + 1, parts) - begin;
        if (by_rows) piece(p, task / parts, begin, count, 0, p->n, workspace(share, share->thread));
        else piece(p, task / parts, 0, p->m, begin, count, workspace(share, share->thread));
    }
    return 0;
}
