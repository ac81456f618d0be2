/* Windows in which each channel is on its own: depthwise convolution and pooling. A vector holds several channels. */

enum { WEIGHTED, SUM, LARGEST, TOGETHER = 4, NEIGHBOURS = 3, CHUNK = 64 };

INLINE Vector larger(Vector a, Vector b) {
    Mask first = (a > b) | (a != a);
    return (Vector)(((Mask)a & first) | ((Mask)b & ~first));
}

/* The window's taps that are not in the padding. They are the phase's own, or are listed after those. */
INLINE const Tap *real_taps(const Phase *phase, const Window *w, i64 *count) {
    Tap *kept = phase->taps + phase->tap_count;
    *count = w->is_inside ? phase->tap_count : 0;
    for (i64 t = 0; !w->is_inside && t < phase->tap_count; t++)
        if (in_image(phase->p, w, phase->taps + t)) {
            kept[*count].offset = phase->taps[t].offset;
            kept[(*count)++].number = phase->taps[t].number;
        }
    return w->is_inside ? phase->taps : kept;
}

/* Neighbouring windows that have the same taps. They are `x_step` and `z_step` floats apart, and a pixel has `n`. */
typedef struct { const Tap *taps; i64 count, n, x_step, z_step; const float *x, *w; float *z; } Run;

INLINE void reduce_vectors(const int how, const int windows, const int vectors, Run run, i64 c) {
    Vector totals[NEIGHBOURS][TOGETHER];
    UNROLLED for (int r = 0; r < windows; r++)
        UNROLLED for (int v = 0; v < vectors; v++) totals[r][v] = how == LARGEST ? (Vector){0} - __builtin_inff() : (Vector){0};
    for (const Tap *tap = run.taps; tap < run.taps + run.count; tap++) {
        const float *x = run.x + tap->offset * run.n + c, *w = run.w + tap->number * run.n + c;
        UNROLLED for (int v = 0; v < vectors; v++) {
            Vector factor = how == WEIGHTED ? ((const Vector *)w)[v] : (Vector){0};
            UNROLLED for (int r = 0; r < windows; r++) {
                const Vector term = ((const Vector *)(x + r * run.x_step))[v];
                if (how == LARGEST) totals[r][v] = larger(totals[r][v], term);
                else totals[r][v] += how == SUM ? term : term * factor;
            }
        }
    }
    UNROLLED for (int r = 0; r < windows; r++)
        UNROLLED for (int v = 0; v < vectors; v++) ((Vector *)(run.z + r * run.z_step + c))[v] = totals[r][v];
}

INLINE void reduce_run(const int how, const int windows, Run run) {
    i64 c = 0;
    for (; c + TOGETHER * LANES <= run.n; c += TOGETHER * LANES) reduce_vectors(how, windows, TOGETHER, run, c);
    for (; c < run.n && run.n >= LANES; c += LANES) {
        c = least(c, run.n - LANES); /* the last may overlap the one before */
        reduce_vectors(how, windows, 1, run, c);
    }
    for (; c < run.n; c++)
        for (int r = 0; r < windows; r++) {
            float total = how == LARGEST ? -__builtin_inff() : 0;
            for (const Tap *tap = run.taps; tap < run.taps + run.count; tap++) {
                const float term = run.x[r * run.x_step + tap->offset * run.n + c];
                if (how == LARGEST) total = total > term || total != total ? total : term;
                else total += how == SUM ? term : term * run.w[tap->number * run.n + c];
            }
            run.z[r * run.z_step + c] = total;
        }
}

INLINE int reduce_windows(const int how, const Windows *p, Share *share) {
    const i64 n = p->channels, batch = most(2048 / n, 1); /* results that are finished together */
    for (i64 number = 0; number < phase_count(p); number++) {
        const Phase phase = open_phase(p, number, workspace(share, share->thread));
        const Walk line = phase.walks[2];
        const i64 first = border(phase.pixels, 1, share->thread, share->threads);
        const i64 stop = border(phase.pixels, 1, share->thread + 1, share->threads);
        Window w = window_at(&phase, first);
        for (i64 i = first, waiting = 0; i < stop;) {
            Run run = {0, 0, n, line.stride * n, line.step * n, p->x + w.input * n, p->w, p->z + w.output * n};
            run.taps = real_taps(&phase, &w, &run.count);
            const int alike = i + NEIGHBOURS <= stop && w.place[2] + NEIGHBOURS <= line.count && fits(&phase, 2, w.at[2])
                              && fits(&phase, 2, w.at[2] + (NEIGHBOURS - 1) * line.stride);
            if (alike) reduce_run(how, NEIGHBOURS, run);
            else reduce_run(how, 1, run);
            for (int r = 0; r < (alike ? NEIGHBOURS : 1); r++, advance(&phase, &w, ++i))
                if (++waiting == batch || i + 1 == stop || phase_count(p) > 1) {
                    finish(p, 0, w.output + 1 - waiting, waiting, 0, n);
                    waiting = 0;
                }
        }
    }
    return 0;
}

KERNEL(convolve_depthwise) { return reduce_windows(WEIGHTED, (const Windows *)a, share); }
KERNEL(pool_sum) { return reduce_windows(SUM, (const Windows *)a, share); }
KERNEL(pool_max) { return reduce_windows(LARGEST, (const Windows *)a, share); }

/* As `correlate`. A few windows go together, so that the sums are loaded and stored less often. */
KERNEL(correlate_depthwise) {
    const Windows *p = (const Windows *)a;
    const Phase phase = open_phase(p, 0, workspace(share, share->thread));
    const i64 n = p->channels, last = border(p->parts, 1, share->thread + 1, share->threads);
    const float *zeros = __builtin_memset(after_taps(p, phase.taps), 0, n * sizeof(float));
    for (i64 part = border(p->parts, 1, share->thread, share->threads); part < last; part++) {
        const i64 first = border(phase.pixels, 1, part, p->parts), stop = border(phase.pixels, 1, part + 1, p->parts);
        float *z = __builtin_memset(p->z + part * phase.tap_count * n, 0, phase.tap_count * n * sizeof(float));
        Window next = window_at(&phase, first), each[TOGETHER];
        for (i64 i = first; i < stop; i += TOGETHER) {
            const float *x[TOGETHER], *dy[TOGETHER];
            UNROLLED for (int r = 0; r < TOGETHER; r++) {
                each[r] = next, dy[r] = i + r < stop ? p->w + (i + r) * n : zeros;
                advance(&phase, &next, i + r + 1);
            }
            for (const Tap *tap = phase.taps; tap < phase.taps + phase.tap_count; tap++) {
                float *sums = z + tap->number * n;
                UNROLLED for (int r = 0; r < TOGETHER; r++)
                    x[r] = i + r < stop && (each[r].is_inside || in_image(p, each + r, tap)) ? p->x + (each[r].input + tap->offset) * n : zeros;
                _Pragma("omp simd") for (i64 c = 0; c < n; c++)
                    sums[c] += (x[0][c] * dy[0][c] + x[1][c] * dy[1][c]) + (x[2][c] * dy[2][c] + x[3][c] * dy[3][c]);
            }
        }
    }
    return 0;
}

/* Of a window's largest elements the first takes all. Windows overlap, so threads share out images and channels. */
KERNEL(pool_max_gradient) {
    const Windows *p = (const Windows *)a;
    const Phase phase = open_phase(p, 0, workspace(share, share->thread));
    const i64 lead = p->channels, chunks = (lead + CHUNK - 1) / CHUNK, windows = phase.pixels / p->images;
    const i64 pixels = p->sides[0].inputs * p->sides[1].inputs * p->sides[2].inputs;
    const i64 last = border(p->images * chunks, 1, share->thread + 1, share->threads);
    for (i64 task = border(p->images * chunks, 1, share->thread, share->threads); task < last; task++) {
        const i64 image = task / chunks, channel = task % chunks * CHUNK, n = least(CHUNK, lead - channel);
        for (i64 i = image * pixels; i < (image + 1) * pixels; i++) __builtin_memset(p->z + i * lead + channel, 0, n * sizeof(float));
        Window w = window_at(&phase, image * windows);
        for (i64 i = image * windows, count; i < (image + 1) * windows; advance(&phase, &w, ++i)) {
            const Tap *taps = real_taps(&phase, &w, &count);
            const float *y = p->y + i * lead + channel;
            float left[CHUNK];
            __builtin_memcpy(left, p->w + i * lead + channel, n * sizeof(float));
            for (const Tap *tap = taps; tap < taps + count; tap++) {
                const i64 at = (w.input + tap->offset) * lead + channel;
                const float *x = p->x + at;
                float *z = p->z + at;
                _Pragma("omp simd") for (i64 c = 0; c < n; c++) {
                    const float rest = left[c];
                    const int takes = (x[c] == y[c]) | (x[c] != x[c]);
                    z[c] += takes ? rest : 0, left[c] = takes ? 0 : rest;
                }
            }
        }
    }
    return 0;
}
