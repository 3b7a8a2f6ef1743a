// Half precision, by way of the host compiler's own type.
#pragma once

typedef _Float16 __half;

static __half __ushort_as_half(unsigned short bits) { return __builtin_bit_cast(__half, bits); }
static unsigned short __half_as_ushort(__half x) { return __builtin_bit_cast(unsigned short, x); }
static float __half2float(__half x) { return x; }
static __half __float2half_rn(float x) { return (__half)x; }
