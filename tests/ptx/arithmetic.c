// Where NVIDIA's arithmetic is not C's. A NaN that an operation makes has all its bits set but the sign.
#include <math.h>

#include "machine.h"

typedef union { u32 bits; float value; } Single;
typedef union { u16 bits; _Float16 value; } Half;

float from_f32(u64 bits) { return (Single){.bits = bits}.value; }
float from_f16(u64 bits) { return (Half){.bits = bits}.value; }
float from_bf16(u64 bits) { return from_f32(bits << 16); }
u64 to_f32(float x) { return isnan(x) ? 0x7fffffff : (Single){.value = x}.bits; }
u64 to_f16(float x) { return isnan(x) ? 0x7fff : (Half){.value = x}.bits; }

u64 to_bf16(float x) {
    u64 bits = to_f32(x);
    return isnan(x) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

float flushed(float x) { return fpclassify(x) == FP_SUBNORMAL ? copysignf(0, x) : x; }

// An approximation is always off in its last bit, so that nothing can come to rely on that.
float inexact(float x) { return isnormal(x) ? from_f32(to_f32(x) ^ 1) : x; }

// These pass over a NaN, and put -0 below 0.
float smaller(float a, float b) { return isnan(b) || a < b || (a == b && signbit(a)) ? a : b; }
float larger(float a, float b) { return -smaller(-a, -b); }

s128 saturated(float x, s128 lowest, s128 highest) {
    return isnan(x) ? 0 : x <= lowest ? lowest : x >= highest ? highest : (s128)x;
}

u32 permuted(u32 low, u32 high, u32 selectors) {
    u32 result = 0;
    for (int place = 0; place < 4; place++, selectors >>= 4) {
        u8 byte = ((u64)high << 32 | low) >> 8 * (selectors & 7);
        if (selectors & 8) byte = byte & 0x80 ? 0xff : 0;
        result |= (u32)byte << 8 * place;
    }
    return result;
}

u32 looked_up(u32 a, u32 b, u32 c, u32 table) {
    u32 result = 0;
    for (int row = 0; row < 8; row++)
        if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
    return result;
}
