/* NCCL's arithmetic: integers wrap, every float step is rounded to the type, and min and max
 * skip NaN. fp8 is computed in half precision and saturates. */
#include "comm.h"
#include <math.h>

size_t type_size(ncclDataType_t type) {
    static const size_t sizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
    return sizes[type];
}

bool is_integer(ncclDataType_t type) { return type <= ncclUint64; }

/* A float narrower than 32 bits. The last three fields are bit patterns without the sign. */
struct format {
    int width, fraction_bits, bias;
    uint32_t largest, overflow, infinity;
};

static const struct format half = {16, 10, 15, 0x7bff, 0x7c00, 0x7c00};
static const struct format bfloat = {16, 7, 127, 0x7f7f, 0x7f80, 0x7f80};
static const struct format e4m3 = {8, 3, 7, 0x7e, 0x7e, 0}; /* It has no infinity. */
static const struct format e5m2 = {8, 2, 15, 0x7b, 0x7b, 0x7c};

static inline float widen(uint32_t bits, struct format format) {
    uint32_t sign = 1u << (format.width - 1), magnitude = bits & (sign - 1);
    float value;
    if (magnitude > format.largest) {
        value = magnitude == format.infinity ? INFINITY : NAN;
    } else if (magnitude >> format.fraction_bits == 0) {
        value = ldexpf(magnitude, 1 - format.bias - format.fraction_bits);
    } else {
        uint32_t wide = (magnitude << (23 - format.fraction_bits)) + ((127 - format.bias) << 23);
        memcpy(&value, &wide, sizeof value);
    }
    return bits & sign ? -value : value;
}

/* Rounds to nearest, ties to even. */
static inline uint32_t narrow(float value, struct format format) {
    uint32_t sign = 1u << (format.width - 1), wide, magnitude;
    if (isnan(value))
        return sign - 1;
    memcpy(&wide, &value, sizeof wide);
    wide &= 0x7fffffff;
    int dropped = 23 - format.fraction_bits;
    if (wide >> 23 <= (uint32_t)(127 - format.bias)) {
        magnitude = rintf(ldexpf(fabsf(value), format.bias + format.fraction_bits - 1));
    } else {
        wide -= (127 - format.bias) << 23;
        magnitude = (wide + (1u << (dropped - 1)) - 1 + (wide >> dropped & 1)) >> dropped;
    }
    return (signbit(value) ? sign : 0) | (magnitude > format.largest ? format.overflow : magnitude);
}

static inline float in_half(float value) { return widen(narrow(value, half), half); }

#define SAME(value) (value)
#define WIDEN_HALF(bits) widen(bits, half)
#define WIDEN_BFLOAT(bits) widen(bits, bfloat)
#define WIDEN_E4M3(bits) widen(bits, e4m3)
#define WIDEN_E5M2(bits) widen(bits, e5m2)
#define NARROW_HALF(value) narrow(value, half)
#define NARROW_BFLOAT(value) narrow(value, bfloat)
#define NARROW_E4M3(value) narrow(in_half(value), e4m3)
#define NARROW_E5M2(value) narrow(in_half(value), e5m2)

/* Each row: the type, its storage, the type that compares, the type that adds and multiplies
 * (unsigned for integers, so that they wrap), and the conversions in and out. */
#define INTEGER_TYPES(X)                                                                           \
    X(ncclInt8, int8_t, int8_t, uint32_t, SAME, SAME)                                              \
    X(ncclUint8, uint8_t, uint8_t, uint32_t, SAME, SAME)                                           \
    X(ncclInt32, int32_t, int32_t, uint32_t, SAME, SAME)                                           \
    X(ncclUint32, uint32_t, uint32_t, uint32_t, SAME, SAME)                                        \
    X(ncclInt64, int64_t, int64_t, uint64_t, SAME, SAME)                                           \
    X(ncclUint64, uint64_t, uint64_t, uint64_t, SAME, SAME)
#define FLOAT_TYPES(X)                                                                             \
    X(ncclFloat16, uint16_t, float, float, WIDEN_HALF, NARROW_HALF)                                \
    X(ncclFloat32, float, float, float, SAME, SAME)                                                \
    X(ncclFloat64, double, double, double, SAME, SAME)                                             \
    X(ncclBfloat16, uint16_t, float, float, WIDEN_BFLOAT, NARROW_BFLOAT)                           \
    X(ncclFloat8e4m3, uint8_t, float, float, WIDEN_E4M3, NARROW_E4M3)                              \
    X(ncclFloat8e5m2, uint8_t, float, float, WIDEN_E5M2, NARROW_E5M2)

#define DISPATCH(TYPES, CASE)                                                                      \
    switch (type) {                                                                                \
        TYPES(CASE)                                                                                \
    default:                                                                                       \
        abort();                                                                                   \
    }
#define ALL_TYPES(X) INTEGER_TYPES(X) FLOAT_TYPES(X)

#define EACH_PAIR(stored, computed, load, store, result)                                           \
    for (size_t index = 0; index < count; index++) {                                               \
        computed a = load(((stored *)into)[index]), b = load(((const stored *)from)[index]);       \
        ((stored *)into)[index] = store(result);                                                   \
    }

#define COMBINE(name, stored, compared, computed, load, store)                                     \
    case name:                                                                                     \
        if (op == ncclMax) {                                                                       \
            EACH_PAIR(stored, compared, load, store, (b > a || isnan((double)a) ? b : a))          \
        } else if (op == ncclMin) {                                                                \
            EACH_PAIR(stored, compared, load, store, (b < a || isnan((double)a) ? b : a))          \
        } else if (op == ncclProd) {                                                               \
            EACH_PAIR(stored, computed, load, store, (a * b))                                      \
        } else {                                                                                   \
            EACH_PAIR(stored, computed, load, store, (a + b))                                      \
        }                                                                                          \
        break;

void combine(void *into, const void *from, size_t count, ncclDataType_t type, ncclRedOp_t op) {
    DISPATCH(ALL_TYPES, COMBINE);
}

#define SCALE(name, stored, compared, computed, load, store)                                       \
    case name: {                                                                                   \
        stored factor, *list = values;                                                             \
        memcpy(&factor, &scalar, sizeof factor);                                                   \
        for (size_t index = 0; index < count; index++)                                             \
            list[index] = store((computed)load(list[index]) * (computed)load(factor));             \
        break;                                                                                     \
    }

void scale(void *values, size_t count, ncclDataType_t type, uint64_t scalar) {
    DISPATCH(ALL_TYPES, SCALE);
}

#define DIVIDE(name, stored, compared, computed, load, store)                                      \
    case name:                                                                                     \
        for (size_t index = 0; index < count; index++)                                             \
            ((stored *)values)[index] /= divisor;                                                  \
        break;

void divide_integers(void *values, size_t count, ncclDataType_t type, int divisor) {
    DISPATCH(INTEGER_TYPES, DIVIDE);
}

#define RECIPROCAL(name, stored, compared, computed, load, store)                                  \
    case name: {                                                                                   \
        stored value = store((computed)1 / divisor);                                               \
        memcpy(&scalar, &value, sizeof value);                                                     \
        break;                                                                                     \
    }

uint64_t reciprocal(ncclDataType_t type, int divisor) {
    uint64_t scalar = 0;
    DISPATCH(FLOAT_TYPES, RECIPROCAL);
    return scalar;
}
