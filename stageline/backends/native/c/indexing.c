/* Take, Put and Store, between a table [batch, size, width] and rows [batch, count, width]. Every index is checked. */

typedef struct { real *data; i64 batch, row; } Rows;

typedef struct {
    i64 batch, size, count, width, wrap, accumulate;
    i64 table_step; /* between the elements of a row. Only Take has any but 1. */
    const i64 *indices;
    i64 index_batch, index_step;
    Rows table, rows;
} Arguments;

INLINE real *row_of(Rows x, i64 batch, i64 row) { return x.data + batch * x.batch + row * x.row; }

/* The row of the table that an index means, or -1. */
INLINE i64 look_up(const Arguments *p, i64 batch, i64 i, Share *share) {
    i64 index = p->indices[batch * p->index_batch + i * p->index_step];
    if (index < (p->wrap ? -p->size : 0) || index >= p->size) return share->bad_index = index, -1;
    return index < 0 ? index + p->size : index;
}

KERNEL(take) {
    const Arguments *p = (const Arguments *)a;
    i64 first = border(p->batch * p->count, 1, share->thread, share->threads);
    i64 last = border(p->batch * p->count, 1, share->thread + 1, share->threads);
    for (i64 batch = first / p->count, i = first % p->count; first < last; first++) {
        i64 row = look_up(p, batch, i, share);
        if (row < 0) return 1;
        const real *restrict source = row_of(p->table, batch, row);
        real *restrict target = row_of(p->rows, batch, i);
        if (p->width == 1) *target = *source;
        else if (p->table_step != 1) for (i64 j = 0; j < p->width; j++) target[j] = source[j * p->table_step];
        else __builtin_memcpy(target, source, p->width * sizeof(real));
        if (++i == p->count) i = 0, batch++;
    }
    return 0;
}

/* Each thread owns a run of the table's rows, so repeated indices are added in order and none is lost. */
KERNEL(put) {
    const Arguments *p = (const Arguments *)a;
    i64 first = border(p->batch * p->size, 1, share->thread, share->threads);
    i64 last = border(p->batch * p->size, 1, share->thread + 1, share->threads);
    for (i64 batch = first / p->size; batch * p->size < last; batch++) {
        i64 low = most(first - batch * p->size, 0), high = least(last - batch * p->size, p->size);
        if (!p->accumulate && low < high)
            __builtin_memset(row_of(p->table, batch, low), 0, (high - low) * p->width * sizeof(real));
        for (i64 i = 0; i < p->count; i++) {
            i64 row = look_up(p, batch, i, share);
            if (row < 0) return 1;
            if (row < low || row >= high) continue;
            const real *restrict source = row_of(p->rows, batch, i);
            real *restrict target = row_of(p->table, batch, row);
            for (i64 j = 0; j < p->width; j++) target[j] += source[j];
        }
    }
    return 0;
}

KERNEL(store) {
    const Arguments *p = (const Arguments *)a;
    for (i64 i = 0; i < p->count; i++) {
        i64 row = look_up(p, 0, i, share);
        if (row < 0) return 1;
        __builtin_memcpy(row_of(p->table, 0, row), row_of(p->rows, 0, i), p->width * sizeof(real));
    }
    return 0;
}
