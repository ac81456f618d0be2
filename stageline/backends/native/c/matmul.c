/* z = x y, z += x y or z = x y + addend, for each entry of a batch. Threads share out entries, rows or columns. */

typedef struct { i64 size, x, y, z, addend; } Axis;

typedef struct {
    Gemm *gemm;
    i64 m, n, k, accumulate;
    Matrix x, y, z;
    const real *addend;
    i64 addend_row, addend_column, rank;
    Axis batch[];
} Arguments;

enum { PANEL = 1 << 16 }; /* elements of z that stay in the cache between being filled and being added to */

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

static void piece(const Arguments *p, i64 entry, i64 row, i64 m, i64 column, i64 n) {
    Matrix x = from(p->x, row, 0), y = from(p->y, 0, column), z = from(p->z, row, column);
    i64 addend = row * p->addend_row + column * p->addend_column;
    for (i64 axis = p->rank - 1; axis >= 0; entry /= p->batch[axis--].size) {
        Axis along = p->batch[axis];
        i64 i = entry % along.size;
        x.data += i * along.x, y.data += i * along.y, z.data += i * along.z, addend += i * along.addend;
    }
    if (p->addend) fill(p, p->addend + addend, z, m, n);
    product(p->gemm, m, n, p->k, 1, x, y, p->accumulate || p->addend, z);
}

KERNEL(matmul) {
    const Arguments *p = (const Arguments *)a;
    i64 entries = 1;
    for (i64 axis = 0; axis < p->rank; axis++) entries *= p->batch[axis].size;
    i64 parts = entries % share->threads && entries < 4 * share->threads ? share->threads : 1;
    i64 by_rows = p->m >= p->n, length = by_rows ? p->m : p->n, width = by_rows ? p->n : p->m;
    i64 first = border(entries * parts, 1, share->thread, share->threads);
    i64 last = border(entries * parts, 1, share->thread + 1, share->threads);
    for (i64 task = first; task < last; task++) {
        i64 begin = border(length, 16, task % parts, parts), end = border(length, 16, task % parts + 1, parts);
        /* Each panel packs the shorter operand again, so panels are kept long enough for that not to matter. */
        i64 panels = p->accumulate ? 1 : most(1, (end - begin) / most(512, PANEL / most(width, 1)));
        for (i64 panel = 0; panel < panels; panel++) {
            i64 start = begin + border(end - begin, 16, panel, panels);
            i64 count = begin + border(end - begin, 16, panel + 1, panels) - start;
            if (by_rows) piece(p, task / parts, start, count, 0, p->n);
            else piece(p, task / parts, 0, p->m, start, count);
        }
    }
    return 0;
}
