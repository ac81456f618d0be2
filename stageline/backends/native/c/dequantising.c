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

/* For a decoder's step, x is rearranged instead, and the codes meet it as they are stored. A lane holds a word of codes.
 * For each vector of words, x has a vector for each place in a word, and then one with the sum of those.
 * A code is masked out where it lies, and x is smaller by as much as that makes it larger. */
typedef uint32_t Stored __attribute__((vector_size(4 * LANES), aligned(1)));
typedef int32_t Whole __attribute__((vector_size(4 * LANES)));

static void rearrange(const float *x, i64 k, i64 bits, i64 vectors, float *to) {
    const i64 places = 32 / bits;
    for (i64 word = 0; word < vectors * LANES; word++) {
        float *own = to + word / LANES * (places + 1) * LANES + word % LANES, total = 0, factor = 1;
        for (i64 place = 0, at = word * places; place < places; place++, at++, factor *= bits == 4 ? 0x1p-4f : 0x1p-8f) {
            const float number = at < k ? x[at] : 0;
            own[place * LANES] = place + 1 < places ? number * factor : number, total += number;
        }
        own[places * LANES] = total;
    }
}

/* So many neighbouring lanes `share` a block. */
INLINE Vector meet(const int bits, const int share, const uint8_t *codes, const Vector *x, const float *scales, const float *zeros, i64 zero_step) {
    const Stored words = *(const Stored *)codes;
    const int last = 32 / bits - 1;
    Vector sum = __builtin_convertvector((Whole)(words >> last * bits), Vector) * x[last], scale, zero = (Vector){0} + *zeros;
    UNROLLED for (int place = 0; place < last; place++)
        sum += __builtin_convertvector((Whole)(words & ((1u << bits) - 1) << place * bits), Vector) * x[place];
    UNROLLED for (int lane = 0; lane < LANES; lane++) scale[lane] = scales[lane / share];
    if (zero_step) UNROLLED for (int lane = 0; lane < LANES; lane++) zero[lane] = zeros[lane / share];
    return (sum - zero * x[last + 1]) * scale;
}

INLINE void as_stored(const int bits, const int share, const Quantised *p, i64 first, i64 stop, const Vector *rearranged) {
    const i64 whole = p->lead / (4 * LANES), vectors = (p->lead + 4 * LANES - 1) / (4 * LANES), each = 32 / bits + 1;
    const i64 shift = __builtin_ctzll(p->block_columns * bits / 32), step = p->zero_step;
    for (i64 row = first; row < stop; row++)
        for (i64 i = 0; i < p->m; i++) {
            const uint8_t *codes = p->codes + row * p->lead;
            const float *scales = p->scales + row * p->blocks_across, *zeros = p->zeros + row * p->blocks_across * step;
            const Vector *x = rearranged + i * vectors * each;
            Vector sums = {0};
            for (i64 v = 0; v < whole; v++, codes += 4 * LANES, x += each) {
                __builtin_prefetch(codes + 2048);
                sums += meet(bits, share, codes, x, scales + (v * LANES >> shift), zeros + (v * LANES >> shift) * step, step);
            }
            if (whole < vectors) {
                uint8_t rest[4 * LANES] = {0};
                float factors[2][LANES] = {{0}};
                __builtin_memcpy(rest, codes, p->lead - whole * 4 * LANES);
                for (i64 block = whole * LANES >> shift, at = 0; block < p->blocks_across; block++, at++)
                    factors[0][at] = scales[block], factors[1][at] = zeros[block * step];
                sums += meet(bits, share, rest, x, factors[0], factors[1], step);
            }
            float total = 0, lanes[LANES];
            *(Vector *)lanes = sums;
            _Pragma("omp simd reduction(+ : total)") for (int lane = 0; lane < LANES; lane++) total += lanes[lane];
            p->z[i * p->rows + row] = total + (p->start.data ? p->start.data[i * p->start.lead + row] : 0);
        }
}

/* Returns whether the codes are of a form that this serves: whole blocks, whose size is a power of 2. */
static int decoder_step(const Quantised *p, i64 first, i64 stop, float *room) {
    const i64 size = p->block_columns, share = least(size * p->bits / 32, LANES), vectors = (p->lead + 4 * LANES - 1) / (4 * LANES);
    const int whole = size >= 16 && !(size & (size - 1)) && p->lead * 8 == p->blocks_across * size * p->bits;
    if (!whole || !p->transposed || p->flip || p->block_rows != 1 || p->bits == 2) return 0;
    for (i64 i = 0; i < p->m; i++) rearrange(p->x + i * p->columns, p->columns, p->bits, vectors, room + i * vectors * (32 / p->bits + 1) * LANES);
#define FORM(b, s) if (s <= LANES && p->bits == b && share == s) as_stored(b, s, p, first, stop, (const Vector *)room);
    FORM(4, 2) FORM(4, 4) FORM(4, 8) FORM(4, 16) FORM(8, 4) FORM(8, 8) FORM(8, 16)
    return 1;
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
    if (p->m <= FEW) {
        if (!decoder_step(p, first, stop, workspace(share, share->thread))) few_rows(p, first, stop, x, z);
        return 0;
    }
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
