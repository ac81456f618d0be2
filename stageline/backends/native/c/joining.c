/* Concat and CumSum. The parts of a Concat are read through any strides. */

typedef struct { i64 size, from, to; } Axis;
typedef struct { const real *from; real *to; i64 rank; Axis axes[]; } Part;

/* Threads share out the rows of each part. A row is its last axis. */
KERNEL(concat) {
    const Part *part = (const Part *)(a + 1);
    for (i64 left = a[0]; left; left--, part = (const Part *)(part->axes + part->rank)) {
        const Axis last = part->axes[part->rank - 1];
        i64 rows = 1;
        for (i64 axis = 0; axis < part->rank - 1; axis++) rows *= part->axes[axis].size;
        const i64 stop = border(rows, 1, share->thread + 1, share->threads);
        for (i64 row = border(rows, 1, share->thread, share->threads); row < stop; row++) {
            const real *restrict from = part->from;
            real *restrict to = part->to;
            for (i64 axis = part->rank - 2, rest = row; axis >= 0; rest /= part->axes[axis--].size) {
                const Axis along = part->axes[axis];
                from += rest % along.size * along.from, to += rest % along.size * along.to;
            }
            if (last.from == 1 && last.to == 1) __builtin_memcpy(to, from, last.size * sizeof(real));
            else for (i64 j = 0; j < last.size; j++) to[j * last.to] = from[j * last.from];
        }
    }
    return 0;
}

/* Along the middle axis of [outer, count, inner]. */
typedef struct { const real *x; real *y; i64 outer, count, inner, exclusive, reverse; } Running;

KERNEL(running_sum) {
    const Running *p = (const Running *)a;
    const i64 step = p->reverse ? -p->inner : p->inner, stop = border(p->outer, 1, share->thread + 1, share->threads);
    for (i64 row = border(p->outer, 1, share->thread, share->threads); row < stop; row++) {
        const i64 first = (row * p->count + (p->reverse ? p->count - 1 : 0)) * p->inner;
        const real *x = p->x + first;
        real *y = p->y + first;
        for (i64 j = 0; j < p->inner; j++) y[j] = p->exclusive ? 0 : x[j];
        for (i64 i = 1; i < p->count; i++, x += step, y += step)
            for (i64 j = 0; j < p->inner; j++) y[step + j] = y[j] + x[p->exclusive ? j : step + j];
    }
    return 0;
}
