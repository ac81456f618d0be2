/* Walking the windows of a kernel over images of three axes, whose channels come last. */

typedef struct { i64 inputs, outputs, taps, stride, dilation, before; } Side;

/* What follows on each result while it is still in the cache: arithmetic with another array, and then a clamp. */
enum { NOTHING, ADD, SUBTRACT, MULTIPLY };
typedef struct { i64 kind; const float *data; i64 lead; double low, high; } Step;

typedef struct {
    const float *x, *w, *y; /* a gradient has that of the result for w */
    float *z;
    i64 images, channels, filters, groups, transposed, packed, parts;
    Side sides[3];
    i64 step_count;
    Step steps[];
} Windows;

/* Along one axis, result number `first + j * step` reads at `offset + j * stride + t * dilation` for each t. */
typedef struct { i64 count, first, step, offset, stride, dilation, taps, first_tap, tap_step; } Walk;

/* How far it is from a window's first tap, along each axis and in pixels. So many taps from it on lie side by side. */
typedef struct { i64 away[3], offset, number, run; } Tap;

/* Results that have the same taps. Those of a transposed convolution fall into one phase for each place in a stride. */
typedef struct { const Windows *p; Walk walks[3]; i64 pixels, tap_count; Tap *taps; } Phase;

INLINE i64 phases_along(const Windows *p, int axis) {
    return p->transposed ? least(p->sides[axis].stride, p->sides[axis].outputs) : 1;
}

INLINE i64 phase_count(const Windows *p) { return phases_along(p, 0) * phases_along(p, 1) * phases_along(p, 2); }
INLINE i64 kernel_taps(const Windows *p) { return p->sides[0].taps * p->sides[1].taps * p->sides[2].taps; }

/* The workspace starts with two lists of taps. */
INLINE float *after_taps(const Windows *p, void *room) {
    return (float *)((char *)room + (2 * kernel_taps(p) * sizeof(Tap) + 63) / 64 * 64);
}

static Walk transposed_walk(Side s, i64 phase) {
    i64 first = 0, step = 1;
    while (first < s.taps && (phase + s.before - first * s.dilation) % s.stride) first++;
    while (step < s.taps && step * s.dilation % s.stride) step++;
    return (Walk){.count = (s.outputs - phase + s.stride - 1) / s.stride, .first = phase, .step = s.stride,
                  .offset = (phase + s.before - first * s.dilation) / s.stride, .stride = 1,
                  .dilation = -step * s.dilation / s.stride,
                  .taps = (s.taps - first + step - 1) / step, .first_tap = first, .tap_step = step};
}

static __attribute__((noinline)) Phase open_phase(const Windows *p, i64 number, Tap *taps) {
    Phase phase = {.p = p, .pixels = p->images, .tap_count = 1, .taps = taps};
    for (int axis = 0; axis < 3; number /= phases_along(p, axis++)) {
        Side s = p->sides[axis];
        phase.walks[axis] = p->transposed ? transposed_walk(s, number % phases_along(p, axis))
                                          : (Walk){s.outputs, 0, 1, -s.before, s.stride, s.dilation, s.taps, 0, 1};
        phase.pixels *= phase.walks[axis].count, phase.tap_count *= phase.walks[axis].taps;
    }
    for (i64 t = phase.tap_count - 1; t >= 0; t--) {
        Tap tap = {.run = 1};
        for (i64 axis = 0, later = phase.tap_count; axis < 3; axis++) {
            Walk walk = phase.walks[axis];
            i64 own = t / (later /= walk.taps) % walk.taps;
            tap.away[axis] = own * walk.dilation;
            tap.offset = tap.offset * p->sides[axis].inputs + tap.away[axis];
            tap.number = tap.number * p->sides[axis].taps + walk.first_tap + own * walk.tap_step;
        }
        if (p->groups == 1 && t + 1 < phase.tap_count && taps[t + 1].offset == tap.offset + 1) tap.run += taps[t + 1].run;
        taps[t] = tap;
    }
    return phase;
}

/* One window. Its first tap is `at` these coordinates, which make the pixel `input`, and may be in the padding. */
typedef struct { i64 image, place[3], at[3], input, output; int line_is_inside, is_inside; } Window;

INLINE int fits(const Phase *phase, int axis, i64 at) {
    uint64_t size = phase->p->sides[axis].inputs, last = at + (phase->walks[axis].taps - 1) * phase->walks[axis].dilation;
    return (uint64_t)at < size && last < size;
}

static __attribute__((noinline)) Window window_at(const Phase *phase, i64 number) {
    Window w;
    for (int axis = 2; axis >= 0; number /= phase->walks[axis--].count) w.place[axis] = number % phase->walks[axis].count;
    w.image = w.input = w.output = number;
    for (int axis = 0; axis < 3; axis++) {
        Walk walk = phase->walks[axis];
        w.at[axis] = walk.offset + w.place[axis] * walk.stride;
        w.input = w.input * phase->p->sides[axis].inputs + w.at[axis];
        w.output = w.output * phase->p->sides[axis].outputs + walk.first + w.place[axis] * walk.step;
    }
    w.line_is_inside = fits(phase, 0, w.at[0]) && fits(phase, 1, w.at[1]);
    w.is_inside = w.line_is_inside && fits(phase, 2, w.at[2]);
    return w;
}

/* Moves on to the window of this number, which is `count` further: in the same line, or the first of the next. */
INLINE void advance_by(const Phase *phase, Window *w, i64 count, i64 number) {
    const Walk *walk = phase->walks + 2;
    if ((w->place[2] += count) == walk->count) {
        *w = window_at(phase, number);
        return;
    }
    w->at[2] += count * walk->stride, w->input += count * walk->stride, w->output += count * walk->step;
    w->is_inside = w->line_is_inside && fits(phase, 2, w->at[2]);
}

INLINE void advance(const Phase *phase, Window *w, i64 number) { advance_by(phase, w, 1, number); }

INLINE int is_within(const Windows *p, const Window *w, const Tap *tap, int axis) {
    return (uint64_t)(w->at[axis] + tap->away[axis]) < (uint64_t)p->sides[axis].inputs;
}

INLINE int in_image(const Windows *p, const Window *w, const Tap *tap) {
    return is_within(p, w, tap, 0) & is_within(p, w, tap, 1) & is_within(p, w, tap, 2);
}

/* The first step, if it can be taken while the sums are still in registers: a bias or none, and a clamp. */
typedef struct { i64 steps; const float *bias; float limits[2]; } Early;

INLINE Early early_step(const Windows *p) {
    const Step *step = p->steps;
    if (!p->step_count || step->kind > ADD || step->lead) return (Early){0, 0, {-__builtin_inff(), __builtin_inff()}};
    return (Early){1, step->data, {step->low, step->high}};
}

#define FINISH(formula)                                             \
    for (i64 i = 0; i < rows; i++, row += lead, other += step.lead) \
        _Pragma("omp simd") for (i64 j = 0; j < n; j++) row[j] = clamp(formula, low, high);

/* Takes the steps but the `done` first, on `n` channels from `channel` on, of pixels that follow each other in the result. */
static __attribute__((noinline)) void finish(const Windows *p, i64 done, i64 pixel, i64 rows, i64 channel, i64 n) {
    for (i64 number = done, lead = p->filters; number < p->step_count; number++) {
        const Step step = p->steps[number];
        const float low = step.low, high = step.high, *other = step.data + pixel * step.lead + channel;
        float *row = p->z + pixel * lead + channel;
        if (step.kind == ADD) FINISH(row[j] + other[j])
        else if (step.kind == SUBTRACT) FINISH(row[j] - other[j])
        else if (step.kind == MULTIPLY) FINISH(row[j] * other[j])
        else FINISH(row[j])
    }
}
