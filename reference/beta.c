#include "reference/beta.h"

#include <math.h>

enum {
    LANCZOS_TERMS = 13,
    MOST_FRACTION_TERMS = 20000
};

/* Lanczos' approximation with the parameters that Boost and CPython use: a ratio of polynomials,
 * given from the constant term up. The denominator is x (x + 1) ... (x + 11). */
static const double lanczos_g = 6.024680040776729583740234375;
static const struct {
    double numerator, denominator;
} lanczos[LANCZOS_TERMS] = {
    {23531376880.41076, 0},         {42919803642.6491, 39916800},   {35711959237.35567, 120543840},
    {17921034426.03721, 150917976}, {6039542586.352028, 105258076}, {1439720407.3117216, 45995730},
    {248874557.86205417, 13339535}, {31426415.585400194, 2637558},  {2876370.6289353725, 357423},
    {186056.26539522348, 32670},    {8071.672002365816, 1925},      {210.82427775157936, 66},
    {2.5066282746310002, 1},
};

static double lanczos_ratio(double x) {
    double numerator = 0;
    double denominator = 0;
    for (int i = 0; i < LANCZOS_TERMS; i++) {
        if (x < 5) {
            numerator = numerator * x + lanczos[LANCZOS_TERMS - 1 - i].numerator;
            denominator = denominator * x + lanczos[LANCZOS_TERMS - 1 - i].denominator;
        } else {
            numerator = numerator / x + lanczos[i].numerator;
            denominator = denominator / x + lanczos[i].denominator;
        }
    }
    return numerator / denominator;
}

double log_gamma(double x) {
    if (x == 1 || x == 2) {
        return 0;
    }
    return log(lanczos_ratio(x)) - lanczos_g + (x - 0.5) * (log(x + lanczos_g - 0.5) - 1);
}

beta_shape beta_shape_of(double a, double b) {
    return (beta_shape){a, b, log_gamma(a + b) - log_gamma(a) - log_gamma(b)};
}

/* The continued fraction of DLMF 8.17.22, by Lentz's method. It converges quickly, and no
 * denominator vanishes, for x < (a + 1) / (a + b + 2). */
static double beta_fraction(double a, double b, double x) {
    double c = 1;
    double d = 1 / (1 - (a + b) * x / (a + 1));
    double value = d;
    for (int term = 2; term < MOST_FRACTION_TERMS; term++) {
        int m = term / 2;
        double numerator = term % 2 ? -(a + m) * (a + b + m) : m * (b - m);
        double coefficient = numerator * x / ((a + term - 1) * (a + term));
        d = 1 / (1 + coefficient * d);
        c = 1 + coefficient / c;
        value *= c * d;
        if (term % 2 && fabs(c * d - 1) < 3e-14) {
            break;
        }
    }
    return value;
}

double incomplete_beta(const beta_shape *shape, double x) {
    double a = shape->a;
    double b = shape->b;
    double front = exp(shape->log_normalizer + a * log(x) + b * log1p(-x));
    return x < (a + 1) / (a + b + 2) ? front * beta_fraction(a, b, x) / a
                                     : 1 - front * beta_fraction(b, a, 1 - x) / b;
}
