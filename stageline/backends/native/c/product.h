/* The product of float matrices, from register tiles in the compiler's own vector types.
 *
 * A block of y is packed into panels that stay in the second cache. A few rows of x, read where they are, stay in the
 * first while they meet each panel. The order of each sum depends on neither the threads nor the other sizes. */
#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#define VECTORS 4
#elif defined(__AVX__)
#define LANES 8
#define VECTORS 2
#elif defined(__aarch64__)
#define LANES 4
#define VECTORS 4
#else
#define LANES 4
#define VECTORS 2
#endif
#endif

enum { ROWS = 6, COLUMNS = LANES * VECTORS, DEPTH = 256, SHALLOW = 64, BLOCK_COLUMNS = 192, BLOCK_ROWS = 1026, LINE = 16 };

/* Half a tile serves a last, narrow panel, and one vector a still narrower one. */
enum { NARROW_VECTORS = VECTORS / 2, NARROW_COLUMNS = LANES * NARROW_VECTORS };

/* Up to so many rows, fetching a weight takes a good part of a product's time. */
enum { FEW_ROWS = 64 };

const i64 panel_width = COLUMNS;

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int32_t Mask __attribute__((vector_size(4 * LANES))); /* what comparing two vectors gives */
typedef float Four __attribute__((vector_size(16), aligned(4)));
#if defined(__clang__)
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (int32_t __attribute__((vector_size(16)))){__VA_ARGS__})
#endif
#define UNROLLED _Pragma("GCC unroll 16")

/* What a result starts as: nothing if `data` is null, and otherwise rows that are `lead` apart.
 * With `limits`, the sum is then held between those two numbers. */
typedef struct { const float *data; i64 lead; const float *limits; } Start;

/* NaN stays NaN. */
INLINE float clamp(float x, float low, float high) {
    x = x < low ? low : x;
    return x > high ? high : x;
}

INLINE Vector clamp_lanes(Vector x, float low, float high) {
    const Vector lows = low - (Vector){0}, highs = high - (Vector){0};
#if (defined(__AVX__) && LANES == 8) || (defined(__AVX512F__) && LANES == 16)
    __asm__("vmaxps %0, %1, %0" : "+v"(x) : "v"(lows)); /* compilers make a comparison and a choice of each */
    __asm__("vminps %0, %1, %0" : "+v"(x) : "v"(highs));
    return x;
#else
    const Mask below = x < lows;
    x = (Vector)((below & (Mask)lows) | (~below & (Mask)x));
    const Mask above = x > highs;
    return (Vector)((above & (Mask)highs) | (~above & (Mask)x));
#endif
}

/* Lines to bring closer while a tile is computed: runs of `run` lines, `lead` floats apart. */
typedef struct { const float *data; i64 lead, run, lines, done; } Ahead;

INLINE void fetch_next(Ahead *ahead) {
    if (!ahead->lines) return;
    __builtin_prefetch(ahead->data + ahead->done * LINE, 0, 2);
    ahead->lines--;
    if (++ahead->done == ahead->run) ahead->done = 0, ahead->data += ahead->lead;
}

INLINE Ahead ahead_of(Matrix x, i64 rows, i64 columns) {
    i64 run = ((x.transposed ? rows : columns) + LINE - 1) / LINE;
    return (Ahead){x.data, x.lead, run, run * (x.transposed ? columns : rows), 0};
}

typedef Vector Sums[ROWS][VECTORS];

#ifndef MULTIPLY_ADD
#define MULTIPLY_ADD(sums, x, y) sums += (x) * (y)
#endif

/* Adds the product of one column of x, whose rows are `down` apart, and one row of a panel. */
INLINE void add_products(const int rows, const int vectors, Sums sums, const float *x, const i64 down, const float *panel) {
    UNROLLED for (int i = 0; i < rows; i++)
        UNROLLED for (int v = 0; v < vectors; v++) MULTIPLY_ADD(sums[i][v], x[i * down], ((const Vector *)panel)[v]);
}

INLINE void store_sums(const int rows, const int vectors, Sums sums, Start start, float *z, i64 lead) {
#define EACH_SUM UNROLLED for (int i = 0; i < rows; i++) UNROLLED for (int v = 0; v < vectors; v++)
    if (start.data) EACH_SUM sums[i][v] += ((const Vector *)(start.data + i * start.lead))[v];
    if (start.limits) EACH_SUM sums[i][v] = clamp_lanes(sums[i][v], start.limits[0], start.limits[1]);
    EACH_SUM ((Vector *)(z + i * lead))[v] = sums[i][v];
}

/* z = x panel + start, for `rows` by so many `vectors`. x's element (i, p) is at i * down + p * across. */
INLINE void tile(const int rows, const int vectors, i64 depth, const float *x, const i64 down, const i64 across,
                 const float *panel, Start start, float *z, i64 lead, Ahead *near, Ahead *far) {
    Sums sums = {0};
    UNROLLED for (int i = 0; i < rows; i++) {
        UNROLLED for (int j = 0; j < vectors * LANES; j += LINE) __builtin_prefetch(z + i * lead + j, 1);
        __builtin_prefetch(z + i * lead + vectors * LANES - 1, 1);
    }
    for (; rows == ROWS && vectors > 1 && depth >= LINE; depth -= LINE) {
        fetch_next(near), fetch_next(far);
        _Pragma("GCC unroll 4") for (int p = 0; p < LINE; p++, x += across, panel += COLUMNS)
            add_products(rows, vectors, sums, x, down, panel);
    }
    for (; depth; depth--, x += across, panel += COLUMNS) add_products(rows, vectors, sums, x, down, panel);
    store_sums(rows, vectors, sums, start, z, lead);
}

static __attribute__((noinline)) void copy_edge(const float *edge, i64 rows, i64 n, Start start, float *z, i64 lead) {
    i64 j = 0;
#define COPY_AS(Type)                                                                                      \
    for (; j + (i64)(sizeof(Type) / sizeof(float)) <= n; j += sizeof(Type) / sizeof(float))                \
        for (i64 i = 0; i < rows; i++) {                                                                   \
            const Type sum = *(const Type *)(edge + i * COLUMNS + j);                                      \
            *(Type *)(z + i * lead + j) = start.data ? sum + *(const Type *)(start.data + i * start.lead + j) : sum; \
        }
    COPY_AS(Vector) COPY_AS(Four) COPY_AS(float)
    for (i64 i = 0; start.limits && i < rows; i++, z += lead)
        for (j = 0; j < n; j++) z[j] = clamp(z[j], start.limits[0], start.limits[1]);
}

INLINE Start moved(Start start, i64 row, i64 column) {
    return (Start){start.data ? start.data + row * start.lead + column : 0, start.lead, start.limits};
}

/* Packed panels of `n` columns in all, `stride` apart, of which the first `depth` rows count. */
typedef struct { const float *data; i64 depth, n, stride; } Panels;

/* One run of rows against all panels. A last one that fills no tile goes through a copy. */
INLINE void tiles(const int rows, const float *x, const i64 down, const i64 across, Panels y, Start start, float *z,
                  i64 lead, Ahead *near, Ahead *far) {
    for (i64 j = 0; j < y.n; j += COLUMNS, y.data += y.stride) {
        float edge[ROWS * COLUMNS];
        int narrow = y.n - j <= NARROW_COLUMNS, single = NARROW_VECTORS > 1 && rows == ROWS && y.n - j <= LANES;
        int whole = j + (single ? LANES : narrow ? NARROW_COLUMNS : COLUMNS) <= y.n;
        Start own = whole ? moved(start, 0, j) : (Start){0};
        float *into = whole ? z + j : edge;
        if (single) tile(rows, 1, y.depth, x, down, across, y.data, own, into, whole ? lead : COLUMNS, near, far);
        else if (narrow) tile(rows, NARROW_VECTORS, y.depth, x, down, across, y.data, own, into, whole ? lead : COLUMNS, near, far);
        else tile(rows, VECTORS, y.depth, x, down, across, y.data, own, into, whole ? lead : COLUMNS, near, far);
        if (!whole) copy_edge(edge, rows, y.n - j, moved(start, 0, j), z + j, lead);
    }
}

/* Panels are a line further apart than they are long, so that they do not all fall into the same sets of the cache. */
INLINE i64 panel_stride(i64 depth) { return depth * COLUMNS + LINE; }

/* As `tile`, for a short sum. Fetching its inputs ahead would cost that a good part of its time. */
INLINE void shallow_tile(const int vectors, i64 depth, const float *x, i64 down, const float *panel, Start start, float *z, i64 lead) {
    Sums sums = {0};
    _Pragma("GCC unroll 2") for (i64 p = 0; p < depth; p++) add_products(ROWS, vectors, sums, x + p, down, panel + p * COLUMNS);
    __asm__("" : "+r"(z), "+r"(lead)); /* or each row's address is kept on the stack */
    store_sums(ROWS, vectors, sums, start, z, lead);
    UNROLLED for (int i = ROWS; i < 2 * ROWS; i++)
        UNROLLED for (int c = 0; c < vectors * LANES; c += LINE) __builtin_prefetch(z + i * lead + c, 1);
}

/* As `tiles`, for whole vectors. */
static __attribute__((noinline)) void shallow_tiles(const float *x, i64 down, const Panels *y, const Start *start, float *z, i64 lead) {
    const float *panel = y->data;
    i64 j = 0;
    for (; j + COLUMNS <= y->n; j += COLUMNS, panel += y->stride)
        shallow_tile(VECTORS, y->depth, x, down, panel, moved(*start, 0, j), z + j, lead);
#define LAST(vectors) \
    if (vectors < VECTORS && y->n - j == vectors * LANES) shallow_tile(vectors, y->depth, x, down, panel, moved(*start, 0, j), z + j, lead);
    LAST(1) LAST(2) LAST(3)
}

/* z = x y + start. x's runs of ROWS rows are `next` apart. Meanwhile `far` is fetched, and a transposed x's `near`. */
static __attribute__((noinline)) void packed_product(i64 m, Matrix x, i64 next, Panels y, Start start, Matrix z,
                                                     Ahead *near, Ahead *far) {
    i64 down = x.transposed ? 1 : x.lead, across = x.transposed ? x.lead : 1, i = 0;
    Ahead first = *near, second = *far;
    for (; i + ROWS <= m; i += ROWS, x.data += next) {
        float *into = z.data + i * z.lead, copy[ROWS][DEPTH + LINE] __attribute__((aligned(64)));
        if (x.transposed) {
            tiles(ROWS, x.data, 1, across, y, moved(start, i, 0), into, z.lead, &first, &second);
            continue;
        }
        if (y.depth <= SHALLOW && y.n % LANES == 0) {
            const Start own = moved(start, i, 0);
            shallow_tiles(x.data, down, &y, &own, into, z.lead);
            continue;
        }
        /* Rows that are a multiple of 2 KiB apart would push each other out of the first cache. */
        int crowded = down % 512 == 0 && y.depth <= DEPTH && y.n > 2 * COLUMNS;
        for (int r = 0; crowded && r < ROWS; r++) __builtin_memcpy(copy[r], x.data + r * down, y.depth * sizeof(float));
        first = ahead_of((Matrix){x.data + next, down, 0}, least(m - i - ROWS, ROWS), y.depth);
        const float *rows = crowded ? copy[0] : x.data;
        tiles(ROWS, rows, crowded ? DEPTH + LINE : down, 1, y, moved(start, i, 0), into, z.lead, &first, &second);
    }
#define REST(rows)                                                                                       \
    if (m - i >= rows) {                                                                                 \
        tiles(rows, x.data, down, across, y, moved(start, i, 0), z.data + i * z.lead, z.lead, near, far); \
        i += rows, x.data += rows * down;                                                                \
    }
    REST(4) REST(2) REST(1)
    if (x.transposed) *near = first;
    *far = second;
}

INLINE void transpose_four(const float *from, i64 from_lead, float *to, i64 to_lead) {
    Four a = *(const Four *)from, b = *(const Four *)(from + from_lead);
    Four c = *(const Four *)(from + 2 * from_lead), d = *(const Four *)(from + 3 * from_lead);
    Four ab = SHUFFLE(a, b, 0, 4, 1, 5), ba = SHUFFLE(a, b, 2, 6, 3, 7);
    Four cd = SHUFFLE(c, d, 0, 4, 1, 5), dc = SHUFFLE(c, d, 2, 6, 3, 7);
    *(Four *)to = SHUFFLE(ab, cd, 0, 1, 4, 5), *(Four *)(to + to_lead) = SHUFFLE(ab, cd, 2, 3, 6, 7);
    *(Four *)(to + 2 * to_lead) = SHUFFLE(ba, dc, 0, 1, 4, 5), *(Four *)(to + 3 * to_lead) = SHUFFLE(ba, dc, 2, 3, 6, 7);
}

/* y, of `depth` by n, as panels of COLUMNS columns. The last is filled up with zeros. */
static __attribute__((noinline)) Panels pack(Matrix y, i64 depth, i64 n, float *restrict panels) {
    i64 stride = panel_stride(depth), whole = n / COLUMNS * COLUMNS;
    if (whole < n) __builtin_memset(panels + whole / COLUMNS * stride, 0, depth * COLUMNS * sizeof(float));
    if (!y.transposed) {
        for (i64 p = 0; p < depth; p++) {
            const float *restrict row = y.data + p * y.lead;
            float *to = panels + p * COLUMNS;
            for (i64 j = 0; j < whole; j += COLUMNS, to += stride)
                UNROLLED for (int v = 0; v < VECTORS; v++) ((Vector *)to)[v] = ((const Vector *)(row + j))[v];
            for (i64 j = whole; j < n; j++) to[j - whole] = row[j];
        }
    }
    for (i64 j = 0; y.transposed && j < n; j += 4) {
        const float *from = y.data + j * y.lead;
        float *to = panels + j / COLUMNS * stride + j % COLUMNS;
        i64 p = 0;
        for (; j + 4 <= n && p + 4 <= depth; p += 4) transpose_four(from + p, y.lead, to + p * COLUMNS, COLUMNS);
        for (; p < depth; p++)
            for (i64 c = 0; c < least(4, n - j); c++) to[p * COLUMNS + c] = from[c * y.lead + p];
    }
    return (Panels){panels, depth, n, stride};
}

/* A transposed x as runs of ROWS rows, each with its columns one after the other. */
static void pack_rows(Matrix x, i64 m, i64 depth, float *restrict to, i64 next) {
    for (i64 first = 0; first < depth; first += 8)
        for (i64 i = 0; i < m; i += ROWS)
            for (i64 p = first; p < least(first + 8, depth); p++) {
                const float *from = x.data + p * x.lead + i;
                float *into = to + i / ROWS * next + p * ROWS;
                if (i + ROWS <= m) __builtin_memcpy(into, from, ROWS * sizeof(float));
                else for (i64 r = 0; r < m - i; r++) into[r] = from[r];
            }
}

/* As few equal parts of at most `limit` as cover `count`, in multiples of `grain`. */
INLINE i64 even_part(i64 count, i64 limit, i64 grain) {
    i64 parts = (count + limit - 1) / limit;
    return ((count + parts - 1) / parts + grain - 1) / grain * grain;
}

/* As `tile`, for an x that is not transposed. Each step fetches from `*ahead`, and moves that on by `pace` floats. */
INLINE void fetching_tile(const int rows, i64 depth, Matrix x, const float *panel, Start start, Matrix z,
                          const float **ahead, i64 pace) {
    Sums sums = {0};
    _Pragma("GCC unroll 2") for (; depth; depth--, x.data++, panel += COLUMNS, *ahead += pace) {
        __builtin_prefetch(*ahead, 0, 2);
        add_products(rows, VECTORS, sums, x.data, x.lead, panel);
    }
    store_sums(rows, VECTORS, sums, start, z.data, z.lead);
}

/* One row against several panels at once, since memory gives more to several streams than to one. */
enum { ABREAST = LANES < 16 && VECTORS == 2 ? 6 : 4 };

INLINE void one_row(i64 k, i64 deep, const float *x, const float *panel, const float *start, float *z) {
    for (i64 first = 0; first < k; first += deep, start = z) {
        Vector sums[ABREAST][VECTORS] = {0};
        for (i64 p = first, stop = least(first + deep, k); p < stop; p++, panel += COLUMNS)
            UNROLLED for (int s = 0; s < ABREAST; s++) {
                UNROLLED for (int j = 0; j < COLUMNS; j += LINE) __builtin_prefetch(panel + s * k * COLUMNS + 16 * LINE + j);
                UNROLLED for (int v = 0; v < VECTORS; v++) sums[s][v] += x[p] * ((const Vector *)(panel + s * k * COLUMNS))[v];
            }
        UNROLLED for (int s = 0; s < ABREAST; s++)
            UNROLLED for (int v = 0; v < VECTORS; v++)
                ((Vector *)z)[s * VECTORS + v] = start ? sums[s][v] + ((const Vector *)start)[s * VECTORS + v] : sums[s][v];
    }
}

/* A few rows against whole panels that are packed already. These are read in the order in which they are stored.
 * While the rows meet one block of a panel, the next is fetched at an even pace, so that the arithmetic hides the wait. */
static __attribute__((noinline)) void streamed_product(i64 m, i64 n, i64 k, Matrix x, const float *panel, Start start, Matrix z) {
    const i64 deep = even_part(k, DEPTH, 1), runs = (m + ROWS - 1) / ROWS, pace = (COLUMNS + runs - 1) / runs;
    i64 j = 0;
    for (; m == 1 && j + ABREAST * COLUMNS <= n; j += ABREAST * COLUMNS, panel += ABREAST * COLUMNS * k)
        one_row(k, deep, x.data, panel, moved(start, 0, j).data, z.data + j);
    for (; j < n; j += COLUMNS)
        for (i64 p = 0; p < k; p += deep) {
            const i64 depth = least(deep, k - p);
            const float *ahead = panel + depth * COLUMNS;
            const Start own = p ? (Start){z.data, z.lead} : start;
            for (i64 run = 0; run < runs; run++) {
                const i64 i = m * run / runs, rows = m * (run + 1) / runs - i;
#define RUN(count) \
    if (rows == count) fetching_tile(count, depth, from(x, i, p), panel, moved(own, i, j), from(z, i, j), &ahead, pace);
                RUN(6) RUN(5) RUN(4) RUN(3) RUN(2) RUN(1)
            }
            panel += depth * COLUMNS;
        }
}

/* z = x y + start, where z is not transposed and k is above 0. `room` is as large as templates.py says.
 * A `packed` y is whole panels of its whole depth already, one after the other. */
static void tiled_product(i64 m, i64 n, i64 k, Matrix x, Matrix y, int packed, Start start, Matrix z, float *room) {
    if (packed && m <= FEW_ROWS && !x.transposed) {
        streamed_product(m, n, k, x, y.data, start, z);
        return;
    }
    i64 deep = even_part(k, DEPTH, 1), wide = even_part(n, BLOCK_COLUMNS, COLUMNS), tall = even_part(m, BLOCK_ROWS, ROWS);
    float *panels = room, *runs = room + wide / COLUMNS * panel_stride(deep);
    for (i64 i = 0; i < m; i += tall)
        for (i64 p = 0; p < k; p += deep) {
            i64 rows = least(tall, m - i), depth = least(deep, k - p), next = ROWS * x.lead;
            i64 later_p = p + deep < k ? p + deep : 0, later_i = later_p ? i : least(i + tall, m);
            Matrix part = from(x, i, p);
            Ahead near = ahead_of(from(x, later_i, later_p), least(tall, m - later_i), least(deep, k - later_p));
            if (x.transposed) {
                pack_rows(part, rows, depth, runs, next = depth * ROWS + LINE);
                part = (Matrix){runs, ROWS, 1};
            }
            for (i64 j = 0; j < n; j += wide) {
                i64 then_j = j + wide < n ? j + wide : 0, then_p = then_j ? p : later_p;
                i64 then_depth = least(deep, k - then_p), then_n = least(wide, n - then_j);
                Ahead far = packed ? ahead_of((Matrix){y.data + then_j * k + then_p * COLUMNS, k * COLUMNS, 0}, then_n / COLUMNS, then_depth * COLUMNS)
                                   : ahead_of(from(y, then_p, then_j), then_depth, then_n);
                Start own = moved(p ? (Start){z.data, z.lead} : start, i, j);
                Panels block = packed ? (Panels){y.data + j * k + p * COLUMNS, depth, least(wide, n - j), k * COLUMNS}
                                      : pack(from(y, p, j), depth, least(wide, n - j), panels);
                packed_product(rows, part, next, block, own, from(z, i, j), &near, &far);
            }
        }
}
