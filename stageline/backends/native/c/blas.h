/* Matrix products through a Fortran-style gemm. The including file defines `real`. */

typedef void Gemm(char *, char *, int *, int *, int *, real *, const real *, int *, const real *, int *, real *, real *, int *);

/* Rows are `lead` apart, or columns are if it is transposed. */
typedef struct { real *data; i64 lead, transposed; } Matrix;

INLINE Matrix from(Matrix x, i64 row, i64 column) {
    x.data += x.transposed ? column * x.lead + row : row * x.lead + column;
    return x;
}

INLINE Matrix flip(Matrix x) { return (Matrix){x.data, x.lead, !x.transposed}; }

/* z = alpha x y + beta z, for x of m by k and y of k by n. */
static void product(Gemm *gemm, int m, int n, int k, real alpha, Matrix x, Matrix y, real beta, Matrix z) {
    if (!m || !n) return;
    if (z.transposed) {
        product(gemm, n, m, k, alpha, flip(y), flip(x), beta, flip(z));
        return;
    }
    /* To Fortran our rows are columns, so it computes z' = y' x'. */
    int x_lead = x.lead, y_lead = y.lead, z_lead = z.lead;
    gemm(y.transposed ? "T" : "N", x.transposed ? "T" : "N", &n, &m, &k, &alpha, y.data, &y_lead, x.data, &x_lead,
         &beta, z.data, &z_lead);
}
