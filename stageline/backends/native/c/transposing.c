/* Copies or adds floats, for each entry of a batch, from a matrix that is dense one way to one that is dense the other. */

typedef struct { i64 size, from, to; } Step;

typedef struct {
    const float *from;
    float *to;
    i64 rows, columns, from_lead, to_lead, accumulate, rank; /* from[row * from_lead + column] */
    Step batch[];
} Transposing;

enum { SIDE = 64 }; /* of a square that stays in the first cache */

/* Too few rows for a square, as an image's colours are. Their elements take turns. */
INLINE void interleave(const int rows, const float *restrict from, i64 lead, i64 columns, float *restrict to) {
    for (i64 j = 0; j < columns; j++)
        UNROLLED for (int i = 0; i < rows; i++) to[j * rows + i] = from[i * lead + j];
}

KERNEL(transposing) {
    const Transposing *p = (const Transposing *)a;
    i64 down = (p->rows + SIDE - 1) / SIDE, across = (p->columns + SIDE - 1) / SIDE, tasks = down * across;
    for (i64 axis = 0; axis < p->rank; axis++) tasks *= p->batch[axis].size;
    const i64 stop = border(tasks, 1, share->thread + 1, share->threads);
    for (i64 task = border(tasks, 1, share->thread, share->threads); task < stop; task++) {
        const i64 row = task % down * SIDE, column = task / down % across * SIDE;
        const i64 rows = least(SIDE, p->rows - row), columns = least(SIDE, p->columns - column);
        const float *from = p->from + row * p->from_lead + column;
        float *to = p->to + column * p->to_lead + row, square[SIDE * SIDE];
        for (i64 axis = p->rank - 1, entry = task / down / across; axis >= 0; entry /= p->batch[axis--].size)
            from += entry % p->batch[axis].size * p->batch[axis].from, to += entry % p->batch[axis].size * p->batch[axis].to;
        if (p->rows == 3 && p->to_lead == 3 && !p->accumulate) {
            interleave(3, from, p->from_lead, columns, to);
            continue;
        }
        for (i64 i = 0; i < rows; i += 4) {
            i64 j = 0;
            for (; i + 4 <= rows && j + 4 <= columns; j += 4)
                transpose_four(from + i * p->from_lead + j, p->from_lead, square + j * SIDE + i, SIDE);
            for (; j < columns; j++)
                for (i64 r = i; r < least(i + 4, rows); r++) square[j * SIDE + r] = from[r * p->from_lead + j];
        }
        for (i64 j = 0; j < columns; j++, to += p->to_lead)
            if (p->accumulate) for (i64 i = 0; i < rows; i++) to[i] += square[j * SIDE + i];
            else for (i64 i = 0; i < rows; i++) to[i] = square[j * SIDE + i];
    }
    return 0;
}
