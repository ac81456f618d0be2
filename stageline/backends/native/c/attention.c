/* Attention, a block of queries at a time, against only the keys that the block can see.
 * The whole score matrix is never held, and the gradient computes each block's weights again. */

typedef struct { float *data; i64 batch, row; } Rows;

typedef struct {
    i64 batch, heads, queries, keys, size, value_size, causal, window, block;
    double scale, rescale;
    i64 threshold, stream;
    const uint32_t *key, *numbers;
    const i64 *segments;
    /* If only live tokens are there, one after the other: the place of each in the padded batch, and how many there are. */
    const i64 *query_places, *key_places;
    i64 live_queries, live_keys;
    const float *bias;
    i64 bias_batch, bias_head, bias_row, bias_column;
    Rows q, k, v, y, dq, dk, dv; /* for the gradient, y is dy */
} Attention;

/* The queries or the keys of one row of the batch: where they start in their tensor, and how many they are.
 * Number i is at position `places[i] - offset` in the padded row, or with no places at `i - offset`. */
typedef struct { i64 first, count, offset; const i64 *places; } Tokens;

/* Queries [row, row + rows) of one head, and the keys [column, column + columns) that they may see.
 * Later blocks of a causal head go on to see `reach` keys from that column. */
typedef struct { i64 batch, head; Tokens queries, keys; i64 row, rows, column, columns, reach; } Block;

enum { FEWEST_ROWS = 16 };

INLINE i64 position(Tokens tokens, i64 i) { return (tokens.places ? tokens.places[i] : i) - tokens.offset; }

/* How many of these rising numbers are below `limit`. */
static i64 count_below(const i64 *numbers, i64 count, i64 limit) {
    i64 low = 0;
    while (low < count) {
        i64 middle = (low + count) / 2;
        if (numbers[middle] < limit) low = middle + 1;
        else count = middle;
    }
    return low;
}

static Tokens tokens_of(const i64 *places, i64 live, i64 batch, i64 length) {
    if (!places) return (Tokens){0, length};
    i64 first = count_below(places, live, batch * length), count = count_below(places, live, (batch + 1) * length) - first;
    int gapless = count && places[first + count - 1] - places[first] == count - 1;
    return gapless ? (Tokens){first, count, batch * length - places[first]} : (Tokens){first, count, batch * length, places + first};
}

/* How many keys come before the place that is `ahead` of a query's. */
INLINE i64 keys_before(Block block, i64 query, i64 ahead) {
    i64 place = position(block.queries, query) + ahead + block.keys.offset;
    return block.keys.places ? count_below(block.keys.places, block.keys.count, place) : most(least(place, block.keys.count), 0);
}

/* The first key that a query may see, and the one after the last. */
INLINE i64 first_key(const Attention *p, Block block, i64 query) { return p->window ? keys_before(block, query, 1 - p->window) : 0; }

INLINE i64 end_of_keys(const Attention *p, Block block, i64 query) {
    return p->causal || p->window ? keys_before(block, query, p->causal ? 1 : p->window) : block.keys.count;
}

/* The head's part of a tensor that has a row for each of these tokens, from a row on. */
INLINE Matrix head_of(const Attention *p, Rows x, Block block, Tokens tokens, i64 size, i64 row) {
    return (Matrix){x.data + (p->key_places ? 0 : block.batch * x.batch) + (tokens.first + row) * x.row + block.head * size, x.row, 0};
}

/* Moves on to the next head that this thread has, or returns 0. Threads get equal numbers of queries. */
static int next_head(const Attention *p, const Share *share, Block *head) {
    i64 total = p->heads * (p->query_places ? p->live_queries : p->batch * p->queries);
    i64 begin = border(total, 1, share->thread, share->threads), end = border(total, 1, share->thread + 1, share->threads);
    for (;;) {
        if (++head->head == p->heads) head->head = 0, head->batch++;
        if (head->batch == p->batch) return 0;
        if (!head->head) {
            head->queries = tokens_of(p->query_places, p->live_queries, head->batch, p->queries);
            head->keys = tokens_of(p->key_places, p->live_keys, head->batch, p->keys);
        }
        i64 before = p->query_places ? head->queries.first : head->batch * p->queries;
        i64 at = least(before * p->heads + head->head * head->queries.count, total - 1);
        if (at >= begin) return at < end;
    }
}

INLINE i64 rounded(i64 count, i64 grain) { return (count + grain - 1) / grain * grain; }

/* Takes so many floats from the workspace. */
INLINE float *claim(float **room, i64 count) { return (*room += rounded(count, LINE)) - rounded(count, LINE); }

INLINE float *claim_panels(float **room, i64 depth, i64 n) {
    return claim(room, rounded(n, COLUMNS) / COLUMNS * panel_stride(depth));
}

/* Scores are held in whole panels, and a line more, so that their rows do not fall into the same sets of the cache. */
INLINE i64 score_lead(i64 columns) { return rounded(columns, COLUMNS) + LINE; }

static void multiply(i64 m, Matrix x, Panels y, i64 depth, i64 n, int accumulate, Matrix z) {
    Ahead none = {0};
    y.depth = depth, y.n = n;
    packed_product(m, x, x.transposed ? ROWS : ROWS * x.lead, y, (Start){accumulate ? z.data : 0, z.lead}, z, &none, &none);
}

/* The block after `last`. It ends where a segment does, unless that would leave it tiny. */
static Block next_block(const Attention *p, Block last) {
    i64 row = last.row + last.rows, end = least(row + p->block, last.queries.count), low = 0, high = last.keys.count;
    if (p->segments && row < end) {
        const i64 *ids = p->segments + last.batch * p->keys;
        low = p->keys, high = 0;
        for (i64 i = row; i < end; i++) {
            if (i > row && ids[i] == ids[i - 1]) continue;
            if (i - row >= FEWEST_ROWS) {
                end = i;
                break;
            }
            i64 first = 0, after = p->keys;
            while (ids[first] != ids[i]) first++;
            while (ids[after - 1] != ids[i]) after--;
            low = least(low, first), high = most(high, after);
        }
    }
    i64 seen = high;
    if (row < end) low = most(low, first_key(p, last, row)), seen = most(least(high, end_of_keys(p, last, end - 1)), low);
    return (Block){last.batch, last.head, last.queries, last.keys, row, end - row, low, seen - low, (p->window ? seen : high) - low};
}

INLINE int needs_other_keys(Block block, Block last) { return block.column != last.column || block.reach != last.reach; }

/* The first, if it is larger. So a NaN is passed over here, and shows in its power instead. */
#define LARGER(a, b)                                                             \
    ({                                                                           \
        __typeof__((a) > (b)) first = (a) > (b);                                 \
        (__typeof__(a))(((__typeof__(first))(a) & first) | ((__typeof__(first))(b) & ~first)); \
    })

INLINE float largest_lane(Vector x) {
    Four top = ((Four *)&x)[0];
    UNROLLED for (int part = 1; part < LANES / 4; part++) top = LARGER(((Four *)&x)[part], top);
    top = LARGER(SHUFFLE(top, top, 2, 3, 0, 1), top);
    return top[0] > top[1] ? top[0] : top[1];
}

INLINE float sum_of_lanes(Vector x) {
    Four total = ((Four *)&x)[0];
    UNROLLED for (int part = 1; part < LANES / 4; part++) total += ((Four *)&x)[part];
    total += SHUFFLE(total, total, 2, 3, 0, 1);
    return total[0] + total[1];
}

/* The block's queries are among its keys, so one segment in all the keys needs no mask. */
static int is_mixed(const Attention *p, Block block) {
    const i64 *ids = p->segments ? p->segments + block.batch * p->keys + block.column : 0;
    int mixed = 0;
    for (i64 j = 1; ids && j < block.columns; j++) mixed |= ids[j] != ids[0];
    return mixed;
}

/* Each step below goes through all rows before the next begins, so that one row's last sums overlap the next row. */

/* Turns products into scores, with minus infinity for hidden keys and for what fills up the last line. */
static void score(const Attention *p, Block block, Matrix tile, float *restrict tops) {
    const i64 n = block.columns, whole = rounded(n, LINE), *ids = is_mixed(p, block) ? p->segments + block.batch * p->keys : 0;
    const float scale = p->scale, hidden = -__builtin_inff();
    for (i64 i = block.row; i < block.row + block.rows; i++) {
        float *restrict scores = tile.data + (i - block.row) * tile.lead;
        const float *restrict bias = p->bias + block.batch * p->bias_batch + block.head * p->bias_head
                                     + position(block.queries, i) * p->bias_row;
        const i64 start = block.column - block.keys.offset;
        if (!p->bias)
            for (i64 j = 0; j < whole; j++) scores[j] *= scale;
        else if (p->bias_column == 1 && !block.keys.places)
            for (i64 j = 0; j < n; j++) scores[j] = scores[j] * scale + bias[start + j];
        else
            for (i64 j = 0; j < n; j++) scores[j] = scores[j] * scale + bias[position(block.keys, block.column + j) * p->bias_column];
        if (ids)
            for (i64 j = 0; j < n; j++) scores[j] = ids[block.column + j] == ids[i] ? scores[j] : hidden;
        for (i64 j = 0, first = least(first_key(p, block, i) - block.column, n); j < first; j++) scores[j] = hidden;
        for (i64 j = most(least(end_of_keys(p, block, i) - block.column, n), 0); j < whole; j++) scores[j] = hidden;
        Vector top = (Vector){0} + hidden;
        for (i64 j = 0; j < whole; j += LANES) top = LARGER(*(Vector *)(scores + j), top);
        const float found = largest_lane(top);
        tops[i - block.row] = found == hidden ? 0 : found;
    }
}

/* Turns scores into the powers of a softmax, and each row's top into one over the sum of its powers. */
static void exponentiate(Block block, Matrix tile, float *restrict tops) {
    const i64 whole = rounded(block.columns, LINE);
    for (i64 i = 0; i < block.rows; i++) {
        float *restrict scores = tile.data + i * tile.lead;
        const float top = tops[i];
        for (i64 j = 0; j < whole; j++) scores[j] = exp_of_negative(scores[j] - top);
    }
    for (i64 i = 0; i < block.rows; i++) {
        Vector total = {0};
        for (i64 j = 0; j < whole; j += LANES) total += *(Vector *)(tile.data + i * tile.lead + j);
        tops[i] = sum_of_lanes(total);
    }
    for (i64 i = 0; i < block.rows; i++) tops[i] = tops[i] == 0 ? 0 : 1 / tops[i];
}

/* Dropout's factors for a row of the block. They follow from each score's number in the padded batch. */
INLINE void draw(const Attention *p, Block block, i64 row, float kept, float *restrict factors) {
    const Stream stream = open_stream(p->key, p->stream);
    const i64 task = block.batch * p->heads + block.head, *places = block.keys.places;
    const i64 query = (p->numbers ? p->numbers[task] : task) * p->queries + position(block.queries, block.row + row);
    const uint32_t first = query * p->keys - block.keys.offset + (places ? 0 : block.column), threshold = p->threshold;
    if (places)
        for (i64 j = 0; j < block.columns; j++) factors[j] = random_bits(stream, first + (uint32_t)places[block.column + j]) >= threshold ? kept : 0;
    else
        for (i64 j = 0; j < rounded(block.columns, LINE); j++) factors[j] = random_bits(stream, first + (uint32_t)j) >= threshold ? kept : 0;
}

KERNEL(attention) {
    const Attention *p = (const Attention *)a;
    float *room = workspace(share, share->thread), *scores = claim(&room, p->block * score_lead(p->keys));
    float *factors = claim(&room, p->block), *kept = claim(&room, score_lead(p->keys));
    float *key_room = claim_panels(&room, p->size, p->keys), *value_room = claim_panels(&room, p->keys, p->value_size);
    for (Block head = {0, -1}; next_head(p, share, &head);) {
        Panels keys = {0}, values = {0};
        for (Block block, last = head; (block = next_block(p, last)).rows; last = block) {
            if (needs_other_keys(block, last)) {
                keys = pack(flip(head_of(p, p->k, block, block.keys, p->size, block.column)), p->size, block.reach, key_room);
                values = pack(head_of(p, p->v, block, block.keys, p->value_size, block.column), block.reach, p->value_size, value_room);
            }
            const i64 n = block.columns;
            Matrix tile = {scores, score_lead(n), 0}, y = head_of(p, p->y, block, block.queries, p->value_size, block.row);
            multiply(block.rows, head_of(p, p->q, block, block.queries, p->size, block.row), keys, p->size, rounded(n, NARROW_COLUMNS), 0, tile);
            score(p, block, tile, factors);
            exponentiate(block, tile, factors);
            for (i64 i = 0; p->key && i < block.rows; i++) {
                draw(p, block, i, 1, kept);
                for (i64 j = 0; j < n; j++) scores[i * tile.lead + j] *= kept[j];
            }
            multiply(block.rows, tile, values, n, p->value_size, 0, y);
            for (i64 i = 0, size = p->value_size; i < block.rows; i++) {
                const float factor = factors[i] * (float)p->rescale;
                for (i64 j = 0; j < size; j++) y.data[i * y.lead + j] *= factor;
            }
        }
    }
    return 0;
}

static void clear(Matrix x, i64 rows, i64 columns) {
    for (i64 i = 0; i < rows; i++) __builtin_memset(x.data + i * x.lead, 0, columns * sizeof(float));
}

/* From a row's powers and the gradients of the dropped weights, to those weights and the gradients of the products. */
INLINE void weigh_back(const Attention *p, Block block, i64 i, float inverse, float *restrict weights, float *restrict changes,
                       float *restrict factors) {
    const i64 n = block.columns, whole = rounded(n, LINE);
    const float scale = p->scale;
    if (p->key) draw(p, block, i, p->rescale, factors);
    for (i64 j = n; j < whole; j++) changes[j] = 0;
    Vector means = {0};
    for (i64 j = 0; j < whole; j += LANES)
        means += (*(Vector *)(weights + j) *= inverse) * (*(Vector *)(changes + j) *= *(Vector *)(factors + j));
    const float mean = sum_of_lanes(means);
    for (i64 j = 0; j < whole; j++) changes[j] = weights[j] * (changes[j] - mean) * scale, weights[j] *= factors[j];
}

KERNEL(attention_gradient) {
    const Attention *p = (const Attention *)a;
    float *room = workspace(share, share->thread), *factors = claim(&room, score_lead(p->keys));
    float *scores = claim(&room, p->block * score_lead(p->keys)), *changes = claim(&room, p->block * score_lead(p->keys));
    float *across_room = claim_panels(&room, p->size, p->keys), *down_room = claim_panels(&room, p->keys, p->size);
    float *value_room = claim_panels(&room, p->value_size, p->keys), *inverses = claim(&room, p->block);
    for (i64 j = 0; j < score_lead(p->keys); j++) factors[j] = 1;
    for (Block head = {0, -1}; next_head(p, share, &head);) {
        Panels across = {0}, down = {0}, values = {0};
        const Block first = next_block(p, head);
        const int reaches_all = first.rows && first.columns == head.keys.count; /* and so writes every key's gradient */
        if (!reaches_all) {
            clear(head_of(p, p->dk, head, head.keys, p->size, 0), head.keys.count, p->size);
            clear(head_of(p, p->dv, head, head.keys, p->value_size, 0), head.keys.count, p->value_size);
        }
        for (Block block, last = head; (block = next_block(p, last)).rows; last = block) {
            const i64 m = block.rows, n = block.columns, adds = block.row || !reaches_all;
            if (needs_other_keys(block, last)) {
                Matrix keys = head_of(p, p->k, block, block.keys, p->size, block.column);
                across = pack(flip(keys), p->size, block.reach, across_room);
                down = pack(keys, block.reach, p->size, down_room);
                values = pack(flip(head_of(p, p->v, block, block.keys, p->value_size, block.column)), p->value_size, block.reach, value_room);
            }
            Matrix q = head_of(p, p->q, block, block.queries, p->size, block.row);
            Matrix dy = head_of(p, p->y, block, block.queries, p->value_size, block.row);
            Matrix weights = {scores, score_lead(n), 0}, d_scores = {changes, weights.lead, 0};
            multiply(m, q, across, p->size, rounded(n, NARROW_COLUMNS), 0, weights);
            multiply(m, dy, values, p->value_size, rounded(n, NARROW_COLUMNS), 0, d_scores);
            score(p, block, weights, inverses);
            exponentiate(block, weights, inverses);
            for (i64 i = 0; i < m; i++)
                weigh_back(p, block, i, inverses[i], scores + i * weights.lead, changes + i * weights.lead, factors);
            Matrix dk = head_of(p, p->dk, block, block.keys, p->size, block.column);
            Matrix dv = head_of(p, p->dv, block, block.keys, p->value_size, block.column);
            multiply(n, flip(weights), pack(dy, m, p->value_size, room), m, p->value_size, adds, dv);
            multiply(m, d_scores, down, n, p->size, 0, head_of(p, p->dq, block, block.queries, p->size, block.row));
            multiply(n, flip(d_scores), pack(q, m, p->size, room), m, p->size, adds, dk);
        }
    }
    return 0;
}
