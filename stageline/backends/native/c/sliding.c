/* Depthwise convolution whose windows overlap along the line, so that each input is loaded once for several of them.
 * Along the line the taps are side by side. Their number TAPS and the STRIDE are defined before this file. */

enum { SEGMENT = 8, SPAN = (SEGMENT - 1) * STRIDE + TAPS };

/* What one line of the kernel meets in a segment of windows: its weights, each pixel or else zeros, and where
 * the next segment's pixels start. Those are fetched ahead, as the processor cannot foresee a walk across pixels. */
typedef struct { const float *w, *pixels[SPAN], *next; } Line;

/* `count` windows, of the `windows` that are computed. The weights of a line are `w_step` apart. */
INLINE void slide(const int windows, i64 count, const Line *lines, i64 line_count, i64 n, i64 w_step, Early early, float *z) {
    for (i64 c = 0; c < n; c += LANES) {
        c = least(c, n - LANES); /* the last may overlap the one before */
        Vector sums[SEGMENT], weights[TAPS];
        UNROLLED for (int r = 0; r < windows; r++) sums[r] = early.bias ? *(const Vector *)(early.bias + c) : (Vector){0};
        for (const Line *line = lines; line < lines + line_count; line++) {
            UNROLLED for (int t = 0; t < TAPS; t++) weights[t] = *(const Vector *)(line->w + t * w_step + c);
            if (line + STRIDE >= lines + line_count) /* the results above have read the other lines */
                UNROLLED for (int j = 0; j < windows * STRIDE * LANES; j += LINE) __builtin_prefetch(line->next + c * windows * STRIDE + j);
            _Pragma("GCC unroll 32") for (int at = 0; at < (windows - 1) * STRIDE + TAPS; at++) {
                const Vector x = *(const Vector *)(line->pixels[at] + c);
                UNROLLED for (int r = 0; r < windows; r++)
                    if (0 <= at - r * STRIDE && at - r * STRIDE < TAPS) sums[r] += x * weights[at - r * STRIDE];
            }
        }
        UNROLLED for (int j = 0; j < windows * LANES; j += LINE) __builtin_prefetch(z + count * n + c * windows + j, 1);
        UNROLLED for (int r = 0; r < windows; r++)
            if (r < count) *(Vector *)(z + r * n + c) = clamp_lanes(sums[r], early.limits[0], early.limits[1]);
    }
}

/* The kernel's lines that are not in the padding, for the segment that starts at this window. Returns how many. */
INLINE i64 list_lines(const Phase *phase, const Window *w, i64 windows, const float *zeros, Line *lines) {
    const Windows *p = phase->p;
    const i64 n = p->channels, leftmost = p->transposed ? TAPS - 1 : 0; /* a transposed kernel is walked backwards */
    i64 count = 0;
    for (const Tap *tap = phase->taps + leftmost; tap < phase->taps + phase->tap_count; tap += TAPS) {
        if (!is_within(p, w, tap, 0) || !is_within(p, w, tap, 1)) continue;
        const float *x = p->x + (w->input + tap->offset) * n;
        for (i64 at = 0, column = w->at[2] + tap->away[2]; at < SPAN; at++)
            lines[count].pixels[at] = (uint64_t)(column + at) < (uint64_t)p->sides[2].inputs ? x + at * n : zeros;
        lines[count].next = x + ((windows - 1) * STRIDE + TAPS) * n;
        lines[count++].w = p->w + tap->number * n;
    }
    return count;
}

/* Needs a single phase, and as many channels as the widest vector has. */
KERNEL(convolve_sliding) {
    const Windows *p = (const Windows *)a;
    const Phase phase = open_phase(p, 0, workspace(share, share->thread));
    const i64 n = p->channels, length = phase.walks[2].count, w_step = p->transposed ? -n : n;
    const i64 width = even_part(length, SEGMENT, 1), lines_of_results = phase.pixels / length;
    const i64 across = (length + width - 1) / width, segments = lines_of_results * across;
    const i64 first = border(segments, 1, share->thread, share->threads), stop = border(segments, 1, share->thread + 1, share->threads);
    Line *lines = (Line *)after_taps(p, phase.taps);
    const float *zeros = __builtin_memset(lines + phase.tap_count / TAPS, 0, n * sizeof(float));
    const Early early = early_step(p);
    i64 number = first / across * length + first % across * width;
    Window w = window_at(&phase, number);
    for (i64 segment = first; segment < stop; segment++) {
        const i64 count = least(width, length - w.place[2]), line_count = list_lines(&phase, &w, count, zeros, lines);
#define SLIDE(windows) slide(windows, count, lines, line_count, n, w_step, early, p->z + number * n)
        if (count <= SEGMENT / 2) SLIDE(SEGMENT / 2);
        else if (count < SEGMENT) SLIDE(SEGMENT - 1);
        else SLIDE(SEGMENT);
        finish(p, early.steps, number, count, 0, n);
        number += count;
        advance_by(&phase, &w, count, number);
    }
    return 0;
}
