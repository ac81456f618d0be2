/* Attention, a block of queries at a time, against only the keys that the block can see.
 * The whole score matrix is never held, and the gradient computes each block's weights again. */

typedef struct { real *data; i64 batch, row; } Rows;

typedef struct {
    Gemm *gemm;
    i64 batch, heads, queries, keys, size, value_size, causal, block;
    double scale, rescale;
    i64 threshold, stream;
    const uint32_t *key, *numbers;
    const i64 *segments;
    const real *bias;
    i64 bias_batch, bias_head, bias_row, bias_column;
    Rows q, k, v, y, dq, dk, dv; /* for the gradient, y is dy */
} Arguments;

/* Queries [row, row + rows) of one head, and the keys [column, column + columns) that they may see. */
typedef struct { i64 batch, head, row, rows, column, columns; } Block;

enum { FEWEST_ROWS = 16 };

INLINE Matrix head_of(Rows x, Block block, i64 size, i64 row) {
    return (Matrix){x.data + block.batch * x.batch + row * x.row + block.head * size, x.row, 0};
}

INLINE Matrix tile(real *data, Block block) { return (Matrix){data, most(block.columns, 1), 0}; }

/* The block after `last`. It ends where a segment does, unless that would leave it tiny. */
static Block next_block(const Arguments *p, Block last) {
    i64 row = last.row + last.rows, end = least(row + p->block, p->queries), low = 0, high = p->keys;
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
    if (p->causal) high = least(high, end);
    return (Block){last.batch, last.head, row, end - row, low, high - low};
}

/* Leaves in `weights` the softmax of each row's visible scores. */
static void weigh(const Arguments *p, Block block, real *restrict weights) {
    i64 n = block.columns;
    const i64 *ids = p->segments ? p->segments + block.batch * p->keys : 0;
    product(p->gemm, block.rows, n, p->size, p->scale, head_of(p->q, block, p->size, block.row),
            flip(head_of(p->k, block, p->size, block.column)), 0, tile(weights, block));
    int mixed = 0; /* the block's queries are among its keys, so one segment in all the keys needs no mask */
    for (i64 j = 1; p->segments && j < n; j++) mixed |= ids[block.column + j] != ids[block.column];
    for (i64 i = block.row; i < block.row + block.rows; i++, weights += n) {
        if (p->bias) {
            const real *bias = p->bias + block.batch * p->bias_batch + block.head * p->bias_head + i * p->bias_row;
            if (p->bias_column == 1)
                for (i64 j = 0; j < n; j++) weights[j] += bias[block.column + j];
            else
                for (i64 j = 0; j < n; j++) weights[j] += bias[(block.column + j) * p->bias_column];
        }
        if (mixed)
            for (i64 j = 0; j < n; j++) weights[j] = ids[block.column + j] == ids[i] ? weights[j] : -__builtin_inff();
        if (p->causal)
            for (i64 j = i + 1 - block.column; j < n; j++) weights[j] = -__builtin_inff();

        real top = -__builtin_inff(), total = 0;
#pragma omp simd reduction(max : top)
        for (i64 j = 0; j < n; j++) top = weights[j] > top ? weights[j] : top;
        top = top == -__builtin_inff() ? 0 : top;
#pragma omp simd reduction(+ : total)
        for (i64 j = 0; j < n; j++) total += weights[j] = exp_float(weights[j] - top);
        real inverse = total == 0 ? 0 : 1 / total;
        for (i64 j = 0; j < n; j++) weights[j] *= inverse;
    }
}

/* What dropout multiplies the weights of one row by. */
INLINE void dropout_factors(const Arguments *p, Block block, i64 row, real *restrict factors) {
    Stream stream = open_stream(p->key, p->stream);
    i64 task = block.batch * p->heads + block.head;
    uint32_t first = ((p->numbers ? p->numbers[task] : task) * p->queries + block.row + row) * p->keys + block.column;
    uint32_t threshold = p->threshold;
    real rescale = p->rescale;
    for (int32_t j = 0; j < block.columns; j++) factors[j] = random_bits(stream, first + j) >= threshold ? rescale : 0;
}

KERNEL(attention) {
    const Arguments *p = (const Arguments *)a;
    real *restrict weights = workspace(share, share->thread), *restrict factors = weights + p->block * p->keys;
    for (i64 task = share->thread; task < p->batch * p->heads; task += share->threads) {
        Block block = {task / p->heads, task % p->heads};
        while ((block = next_block(p, block)).rows) {
            weigh(p, block, weights);
            for (i64 i = 0, n = block.columns; p->key && i < block.rows; i++) {
                dropout_factors(p, block, i, factors);
                for (i64 j = 0; j < n; j++) weights[i * n + j] *= factors[j];
            }
            product(p->gemm, block.rows, p->value_size, block.columns, 1, tile(weights, block),
                    head_of(p->v, block, p->value_size, block.column), 0, head_of(p->y, block, p->value_size, block.row));
        }
    }
    return 0;
}

static void clear(Matrix x, i64 rows, i64 columns) {
    for (i64 i = 0; i < rows; i++) __builtin_memset(x.data + i * x.lead, 0, columns * sizeof(real));
}

KERNEL(attention_gradient) {
    const Arguments *p = (const Arguments *)a;
    real *weights = workspace(share, share->thread), *changes = weights + p->block * p->keys;
    real *restrict factors = changes + p->block * p->keys;
    for (i64 j = 0; j < p->keys; j++) factors[j] = 1;
    for (i64 task = share->thread; task < p->batch * p->heads; task += share->threads) {
        Block block = {task / p->heads, task % p->heads};
        clear(head_of(p->dk, block, p->size, 0), p->keys, p->size);
        clear(head_of(p->dv, block, p->value_size, 0), p->keys, p->value_size);
        while ((block = next_block(p, block)).rows) {
            i64 m = block.rows, n = block.columns;
            Matrix dy = head_of(p->y, block, p->value_size, block.row), d_scores = tile(changes, block);
            weigh(p, block, weights);
            product(p->gemm, m, n, p->value_size, 1, dy, flip(head_of(p->v, block, p->value_size, block.column)), 0, d_scores);
            for (i64 i = 0; i < m; i++) {
                real *restrict weight = weights + i * n, *restrict change = changes + i * n, mean = 0;
                if (p->key) dropout_factors(p, block, i, factors);
#pragma omp simd reduction(+ : mean)
                for (i64 j = 0; j < n; j++) mean += weight[j] * (change[j] *= factors[j]);
                for (i64 j = 0; j < n; j++) change[j] = weight[j] * (change[j] - mean), weight[j] *= factors[j];
            }
            product(p->gemm, n, p->value_size, m, 1, flip(tile(weights, block)), dy, 1,
                    head_of(p->dv, block, p->value_size, block.column));
            product(p->gemm, m, p->size, n, p->scale, d_scores, head_of(p->k, block, p->size, block.column), 0,
                    head_of(p->dq, block, p->size, block.row));
            product(p->gemm, n, p->size, m, p->scale, flip(d_scores), head_of(p->q, block, p->size, block.row), 1,
                    head_of(p->dk, block, p->size, block.column));
        }
    }
    return 0;
}
