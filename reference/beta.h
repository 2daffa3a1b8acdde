/* The gamma and beta functions behind OrbitQuant's codebooks.
 *
 * Their rounding errors reach the last bit of some f32 tables, and OrbitQuant's validator compares
 * tables bit for bit. So the order of every operation here is part of the format, and a more
 * accurate version, such as libm's lgamma, would be wrong. At K = 16,384 the density's
 * constant comes from two log-gamma values near 65,000, and one ulp of either moves a 4-bit
 * centroid by a relative 1e-9, which can cross an f32 tie. With another libm's log and exp, or a
 * Python that fuses multiply-adds, OrbitQuant's own tables can differ by one ulp too. */
#ifndef REFERENCE_BETA_H
#define REFERENCE_BETA_H

/* log(gamma(x)) for x >= 1/2, with the bits of Python's math.lgamma. */
double log_gamma(double x);

typedef struct beta_shape {
    double a, b;
    double log_normalizer; /* -log(beta(a, b)) */
} beta_shape;

beta_shape beta_shape_of(double a, double b);

/* The regularized incomplete beta function I(x; a, b). */
double incomplete_beta(const beta_shape *shape, double x);

#endif
