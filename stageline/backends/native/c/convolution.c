/* Convolutions as products on the register tiles. A row of the left matrix is a window: its taps, each with its channels.
 * That matrix is never stored. A few of its rows are put together in the first cache, just before they meet the filters. */

enum { WINDOW_LEAD = DEPTH + LINE, PLAIN_RUN = 4 * ROWS, SLICE = 96, SLICE_LEAD = SLICE + LINE };

INLINE void copy_floats(float *restrict to, const float *restrict from, i64 n) {
    if (n >= LANES) {
        for (i64 j = 0; j < n - LANES; j += LANES) {
            *(Vector *)(to + j) = *(const Vector *)(from + j);
            __asm__(""); /* or this becomes a call of memcpy */
        }
        *(Vector *)(to + n - LANES) = *(const Vector *)(from + n - LANES);
        return;
    }
    /* A piece from each end covers any count up to twice its own. */
#define BY_ENDS(piece)                                                                  \
    if (piece < LANES && n >= piece) {                                                  \
        __builtin_memcpy(to, from, piece * sizeof(float));                              \
        __builtin_memcpy(to + n - piece, from + n - piece, piece * sizeof(float));      \
        return;                                                                         \
    }
    BY_ENDS(8) BY_ENDS(4) BY_ENDS(2) BY_ENDS(1)
}

/* So many columns of the left matrix, from this channel of this tap on. `x` is at the group's first channel. */
typedef struct { const float *x; i64 channels, tap, channel, depth; } Columns;

INLINE Columns columns_of(const Windows *p, i64 group, i64 first, i64 depth) {
    i64 channels = p->channels / p->groups;
    return (Columns){p->x + group * channels, channels, first / channels, first % channels, depth};
}

/* Copies the windows from `*next` on, whose number is `number`, and moves that on. */
static __attribute__((noinline)) void gather(const Phase *phase, Window *next, i64 number, i64 rows, Columns c, float *to,
                                             i64 lead, i64 *outputs) {
    static const float zeros[DEPTH];
    const i64 pixel = phase->p->channels;
    Window w = *next;
    const Walk *line = phase->walks + 2;
    for (i64 i = 0, alike; i < rows; to += alike * lead) {
        const Tap *tap = phase->taps + c.tap;
        /* Neighbours that are clear of the padding differ only in where they start. */
        alike = w.is_inside ? least(rows - i, line->count - w.place[2]) : 1;
        while (alike > 1 && !fits(phase, 2, w.at[2] + (alike - 1) * line->stride)) alike--;
        for (i64 done = 0, channel = c.channel; done < c.depth; channel = 0) {
            const i64 run = w.is_inside ? tap->run : 1, n = least(run * c.channels - channel, c.depth - done);
            const int real = w.is_inside || in_image(phase->p, &w, tap);
            const float *from = real ? c.x + (w.input + tap->offset) * pixel + channel : zeros;
            for (i64 r = 0; r < alike; r++) copy_floats(to + r * lead + done, from + r * line->stride * pixel, n);
            done += n, tap += run;
        }
        for (i64 r = 0; outputs && r < alike; r++) outputs[i + r] = w.output + r * line->step;
        i += alike;
        advance_by(phase, &w, alike, number + i);
    }
    *next = w;
}

/* The rows of the filters that these columns meet. A phase's taps need not follow each other there. */
static Panels pack_filters(const Phase *phase, Columns c, i64 filter, i64 n, float *panels) {
    const i64 stride = panel_stride(c.depth), whole = n / COLUMNS * COLUMNS;
    if (whole < n) __builtin_memset(panels + whole / COLUMNS * stride, 0, c.depth * COLUMNS * sizeof(float));
    for (i64 k = 0; k < c.depth; k++) {
        const float *row = phase->p->w + (phase->taps[c.tap].number * c.channels + c.channel) * phase->p->filters + filter;
        float *to = panels + k * COLUMNS;
        for (i64 j = 0; j < whole; j += COLUMNS, to += stride)
            UNROLLED for (int v = 0; v < VECTORS; v++) ((Vector *)to)[v] = ((const Vector *)(row + j))[v];
        copy_floats(to, row + whole, n - whole);
        if (++c.channel == c.channels) c.channel = 0, c.tap++;
    }
    return (Panels){panels, c.depth, n, stride};
}

/* Whether each window is the pixel of its own number, so that the images are the left matrix already. */
INLINE int is_pointwise(const Windows *p) {
    int plain = 1;
    for (const Side *s = p->sides; s < p->sides + 3; s++) plain &= s->taps == 1 && s->stride == 1 && !s->before && s->inputs == s->outputs;
    return plain;
}

/* Some windows against one block of filters. It `adds` to the results unless it is the first, and the last `ends` them. */
static void block(const Phase *phase, i64 first, i64 stop, Columns c, Panels y, i64 filter, int adds, int ends, Ahead *far) {
    const Windows *p = phase->p;
    const int plain = is_pointwise(p), apart = phase_count(p) > 1 || phase->walks[2].step > 1;
    float windows[ROWS * WINDOW_LEAD] __attribute__((aligned(64))), sums[ROWS][BLOCK_COLUMNS];
    Window w = window_at(phase, first);
    const Early early = early_step(p);
    const int clamps = ends && (early.limits[0] > -__builtin_inff() || early.limits[1] < __builtin_inff());
    for (i64 i = first, outputs[ROWS], rows; i < stop; i += rows) {
        rows = least(plain ? PLAIN_RUN : ROWS, stop - i);
        Matrix x = plain ? (Matrix){(float *)c.x + i * p->channels + c.channel, p->channels} : (Matrix){windows, WINDOW_LEAD};
        Matrix z = apart ? (Matrix){sums[0], BLOCK_COLUMNS} : (Matrix){p->z + i * p->filters + filter, p->filters};
        if (!plain) gather(phase, &w, i, rows, c, windows, WINDOW_LEAD, outputs);
        for (i64 r = 0; apart && adds && r < rows; r++) copy_floats(sums[r], p->z + outputs[r] * p->filters + filter, y.n);
        Start start = adds ? (Start){z.data, z.lead} : moved((Start){early.bias}, 0, filter);
        start.limits = clamps ? early.limits : 0;
        packed_product(rows, x, ROWS * x.lead, y, start, z, &(Ahead){0}, far);
        for (i64 r = 0; apart && r < rows; r++) {
            copy_floats(p->z + outputs[r] * p->filters + filter, sums[r], y.n);
            if (ends) finish(p, early.steps, outputs[r], 1, filter, y.n);
        }
        if (ends && !apart) finish(p, early.steps, i, rows, filter, y.n);
    }
}

/* The windows from `first` to `stop`, and `n` of a group's filters from `filter` on. */
static void convolve_part(const Phase *phase, i64 group, i64 first, i64 stop, i64 filter, i64 n, float *panels) {
    const Windows *p = phase->p;
    const i64 k = phase->tap_count * (p->channels / p->groups), deep = even_part(most(k, 1), DEPTH, k % LINE ? 1 : LINE);
    const i64 wide = even_part(n, BLOCK_COLUMNS, COLUMNS), tall = even_part(stop - first, BLOCK_ROWS, ROWS);
    for (i64 i = first; i < stop; i += tall)
        for (i64 j = filter; j < filter + n; j += wide)
            for (i64 at = 0; at < most(k, 1); at += deep) {
                const Columns c = columns_of(p, group, at, least(deep, k - at));
                const i64 count = least(wide, filter + n - j), ends = at + deep >= k;
                Panels y = p->packed ? (Panels){p->w + j * k + at * COLUMNS, c.depth, count, k * COLUMNS}
                                     : pack_filters(phase, c, j, count, panels);
                const i64 then_j = ends ? j + wide : j, then_at = ends ? 0 : at + deep;
                Ahead far = {0};
                if (p->packed && then_j < filter + n)
                    far = ahead_of((Matrix){(float *)p->w + then_j * k + then_at * COLUMNS, y.stride},
                                   least(wide, filter + n - then_j) / COLUMNS, least(deep, k - then_at) * COLUMNS);
                block(phase, i, least(i + tall, stop), c, y, j, at > 0, ends, &far);
            }
}

/* w is [tap, channel of a group, filter]. Threads share out the windows, or if those are few the filters. */
KERNEL(convolve) {
    const Windows *p = (const Windows *)a;
    const i64 thread = share->thread, threads = share->threads, n = p->filters / p->groups;
    for (i64 number = 0; number < phase_count(p); number++) {
        const Phase phase = open_phase(p, number, workspace(share, thread));
        const int uneven = n < 2 * COLUMNS * threads && n % (COLUMNS * threads); /* too few panels to share out fairly */
        const int by_rows = phase.pixels >= least(n, (uneven ? 3 * ROWS : 96) * threads);
        const i64 length = by_rows ? phase.pixels : n, grain = by_rows ? ROWS : COLUMNS;
        const i64 begin = border(length, grain, thread, threads), end = border(length, grain, thread + 1, threads);
        for (i64 group = 0; group < p->groups && begin < end; group++)
            if (by_rows) convolve_part(&phase, group, begin, end, group * n, n, after_taps(p, phase.taps));
            else convolve_part(&phase, group, 0, phase.pixels, group * n + begin, end - begin, after_taps(p, phase.taps));
    }
    return 0;
}

/* Rows `top` to `bottom` of a group's part of z, summed over the windows from `first` to `stop`. */
static void correlate_part(const Phase *phase, i64 group, i64 first, i64 stop, i64 top, i64 bottom, float *z) {
    const Windows *p = phase->p;
    const i64 n = p->filters / p->groups, wide = even_part(n, BLOCK_COLUMNS, COLUMNS);
    const i64 deep = even_part(most(stop - first, 1), DEPTH, 1);
    float *windows = after_taps(p, phase->taps), *panels = windows + DEPTH * SLICE_LEAD;
    for (i64 k = top; first == stop && k < bottom; k++) __builtin_memset(z + k * p->filters + group * n, 0, n * sizeof(float));
    for (i64 j = group * n; j < (group + 1) * n; j += wide)
        for (i64 i = first; i < stop; i += deep) {
            const i64 depth = least(deep, stop - i);
            const Panels y = pack((Matrix){(float *)p->w + i * p->filters + j, p->filters}, depth, least(wide, (group + 1) * n - j), panels);
            const Window start = window_at(phase, i);
            for (i64 k = top; k < bottom; k += SLICE) {
                const Columns c = columns_of(p, group, k, least(SLICE, bottom - k));
                const Matrix into = {z + k * p->filters + j, p->filters};
                Window w = start;
                gather(phase, &w, i, depth, c, windows, SLICE_LEAD, 0);
                packed_product(c.depth, (Matrix){windows, SLICE_LEAD, 1}, ROWS, y, (Start){i > first ? into.data : 0, into.lead},
                               into, &(Ahead){0}, &(Ahead){0});
            }
        }
}

/* The filters' gradient. z is [part, tap, channel of a group, filter], and each part sums its own share of the windows. */
KERNEL(correlate) {
    const Windows *p = (const Windows *)a;
    const Phase phase = open_phase(p, 0, workspace(share, share->thread));
    const i64 k = phase.tap_count * (p->channels / p->groups), sums = p->parts * p->groups;
    const i64 cuts = sums % share->threads && sums < 4 * share->threads ? share->threads : 1;
    const i64 stop = border(sums * cuts, 1, share->thread + 1, share->threads);
    for (i64 task = border(sums * cuts, 1, share->thread, share->threads); task < stop; task++) {
        const i64 cut = task % cuts, group = task / cuts % p->groups, part = task / cuts / p->groups;
        correlate_part(&phase, group, border(phase.pixels, 1, part, p->parts), border(phase.pixels, 1, part + 1, p->parts),
                       border(k, ROWS, cut, cuts), border(k, ROWS, cut + 1, cuts), p->z + part * k * p->filters);
    }
    return 0;
}
