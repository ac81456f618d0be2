/* The changes of basis in `ops/winograd.py`, which also gives the matrices OF_INPUTS and OF_RESULTS.
 * An image has at least a vector of channels, and the last vector may overlap the one before. */

enum { POINTS = 6, SIDE = 4, FROM_INPUTS = 0, FROM_RESULTS, TO_RESULTS };

/* Along one axis. The zeros in the matrices are left out while compiling. */
INLINE void change_basis(const int how, const Vector *from, Vector *to) {
    const int made = how == TO_RESULTS ? SIDE : POINTS, given = how == FROM_RESULTS ? SIDE : POINTS;
    UNROLLED for (int i = 0; i < made; i++) {
        Vector sum = {0};
        UNROLLED for (int j = 0; j < given; j++) {
            const float factor = how == FROM_INPUTS ? OF_INPUTS[i][j] : how == FROM_RESULTS ? OF_RESULTS[i][j] : OF_RESULTS[j][i];
            if (factor) sum += factor * from[j];
        }
        to[i] = sum;
    }
}

typedef struct { i64 down, across, count, stored; } Tiles;

INLINE Tiles tiles_of(const Windows *p) {
    i64 down = (p->sides[1].outputs + SIDE - 1) / SIDE, across = (p->sides[2].outputs + SIDE - 1) / SIDE;
    return (Tiles){down, across, p->images * down * across, p->images * down * across | 1};
}

INLINE int to_tiles(const int how, const Windows *p, Share *share) {
    const int side = how == FROM_INPUTS ? POINTS : SIDE;
    const Tiles t = tiles_of(p);
    const i64 n = p->channels, height = p->sides[1].inputs, width = p->sides[2].inputs;
    const i64 stop = border(t.stored, 1, share->thread + 1, share->threads);
    const float *zeros = __builtin_memset(workspace(share, share->thread), 0, n * sizeof(float)), *pixels[POINTS][POINTS];
    for (i64 tile = border(t.stored, 1, share->thread, share->threads); tile < stop; tile++) {
        const i64 image = tile / t.across / t.down, top = tile / t.across % t.down * SIDE - p->sides[1].before;
        const i64 left = tile % t.across * SIDE - p->sides[2].before;
        for (i64 i = 0; i < side; i++)
            for (i64 j = 0; j < side; j++) {
                const int inside = tile < t.count && (uint64_t)(top + i) < (uint64_t)height && (uint64_t)(left + j) < (uint64_t)width;
                pixels[i][j] = inside ? p->x + ((image * height + top + i) * width + left + j) * n : zeros;
            }
        for (i64 c = 0; c < n; c += LANES) {
            Vector half[POINTS][POINTS], line[POINTS], result[POINTS];
            c = least(c, n - LANES);
            for (int j = 0; j < side; j++) {
                UNROLLED for (int i = 0; i < side; i++) line[i] = *(const Vector *)(pixels[i][j] + c);
                change_basis(how, line, result);
                UNROLLED for (int i = 0; i < POINTS; i++) half[i][j] = result[i];
            }
            float *z = p->z + tile * n + c;
            for (int i = 0; i < POINTS; i++) {
                change_basis(how, half[i], result);
                UNROLLED for (int j = 0; j < POINTS; j++, z += t.stored * n) __builtin_prefetch(z + 2 * LINE, 1), *(Vector *)z = result[j];
            }
        }
    }
    return 0;
}

KERNEL(inputs_to_tiles) { return to_tiles(FROM_INPUTS, (const Windows *)a, share); }
KERNEL(results_to_tiles) { return to_tiles(FROM_RESULTS, (const Windows *)a, share); }

KERNEL(from_tiles) {
    const Windows *p = (const Windows *)a;
    const Tiles t = tiles_of(p);
    const i64 n = p->filters, height = p->sides[1].outputs, width = p->sides[2].outputs;
    const i64 stop = border(t.count, 1, share->thread + 1, share->threads);
    for (i64 tile = border(t.count, 1, share->thread, share->threads); tile < stop; tile++) {
        const i64 top = tile / t.across % t.down * SIDE, left = tile % t.across * SIDE;
        const i64 first = (tile / t.across / t.down * height + top) * width + left;
        const i64 rows = least(SIDE, height - top), columns = least(SIDE, width - left);
        for (i64 c = 0; c < n; c += LANES) {
            Vector half[SIDE][POINTS], line[POINTS], result[SIDE];
            c = least(c, n - LANES);
            for (int j = 0; j < POINTS; j++) {
                UNROLLED for (int i = 0; i < POINTS; i++) {
                    const float *x = p->x + ((i * POINTS + j) * t.stored + tile) * n + c;
                    __builtin_prefetch(x + 2 * LINE), line[i] = *(const Vector *)x;
                }
                change_basis(TO_RESULTS, line, result);
                UNROLLED for (int i = 0; i < SIDE; i++) half[i][j] = result[i];
            }
            for (i64 i = 0; i < rows; i++) {
                change_basis(TO_RESULTS, half[i], result);
                UNROLLED for (int j = 0; j < SIDE; j++)
                    if (j < columns) *(Vector *)(p->z + (first + i * width + j) * n + c) = result[j];
            }
        }
        for (i64 i = 0; i < rows; i++) finish(p, 0, first + i * width, columns, 0, n);
    }
    return 0;
}
