/* What the instructions do, after the pseudocode in volume 2 of Intel's Software Developer's Manual.
   Where the processor would raise an exception, these abort. */

#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define REQUIRE(condition) ((condition) ? (void)0 : abort())

static float flushed(float x) { return fpclassify(x) == FP_SUBNORMAL ? copysignf(0, x) : x; }

static float widened(uint16_t half) {
    uint32_t bits = (uint32_t)half << 16;
    float x;
    memcpy(&x, &bits, 4);
    return flushed(x);
}

static float add_product(float sum, uint16_t a, uint16_t b) {
    return flushed(fmaf(widened(a), widened(b), flushed(sum)));
}

void emulated_vpdpbusd(uint32_t *sums, const uint8_t *a, const int8_t *b, int lanes) {
    for (int i = 0; i < 4 * lanes; i++) sums[i / 4] += (uint32_t)(a[i] * b[i]);
}

void emulated_vpdpwssd(uint32_t *sums, const int16_t *a, const int16_t *b, int lanes) {
    for (int i = 0; i < 2 * lanes; i++) sums[i / 2] += (uint32_t)(a[i] * b[i]);
}

void emulated_dpbf16ps(float *sums, const uint16_t *a, const uint16_t *b, int lanes) {
    for (int i = 0; i < lanes; i++)
        sums[i] = add_product(add_product(sums[i], a[2 * i + 1], b[2 * i + 1]), a[2 * i], b[2 * i]);
}

void emulated_cvtneps2bf16(uint16_t *halves, const float *source) {
    for (int i = 0; i < 16; i++) {
        uint32_t bits;
        memcpy(&bits, source + i, 4);
        switch (fpclassify(source[i])) {
        case FP_ZERO: case FP_SUBNORMAL: halves[i] = bits >> 16 & 0x8000; break;
        case FP_INFINITE: halves[i] = bits >> 16; break;
        case FP_NAN: halves[i] = bits >> 16 | 0x40; break;
        default: halves[i] = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
        }
    }
}

typedef union {
    uint8_t bytes[64];
    uint16_t halves[32];
    uint32_t words[16];
    float floats[16];
} Row;

static _Thread_local struct {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} config;
static _Thread_local Row tiles[8][16];

void emulated_tilerelease(void) {
    memset(&config, 0, sizeof config);
    memset(tiles, 0, sizeof tiles);
}

void emulated_ldtilecfg(const void *source) {
    emulated_tilerelease();
    memcpy(&config, source, 64);
    REQUIRE(config.palette == 1 && config.start_row == 0);
    for (int i = 0; i < 14; i++) REQUIRE(!config.reserved[i]);
    for (int t = 0; t < 16; t++) {
        REQUIRE(config.row_bytes[t] <= (t < 8 ? 64 : 0) && config.rows[t] <= (t < 8 ? 16 : 0));
        REQUIRE(!config.row_bytes[t] == !config.rows[t]);
    }
}

static Row *tile(uint8_t t) {
    REQUIRE(config.palette == 1 && t < 8 && config.rows[t] && config.row_bytes[t] % 4 == 0);
    return tiles[t];
}

void emulated_tilezero(uint8_t t) { memset(tile(t), 0, sizeof tiles[0]); }

void emulated_tileloadd64(uint8_t t, const char *base, int64_t stride) {
    emulated_tilezero(t);
    for (int m = 0; m < config.rows[t]; m++) memcpy(tile(t) + m, base + m * stride, config.row_bytes[t]);
}

void emulated_tilestored64(uint8_t t, char *base, int64_t stride) {
    for (int m = 0; m < config.rows[t]; m++) memcpy(base + m * stride, tile(t) + m, config.row_bytes[t]);
}

static void require_matching(uint8_t c, uint8_t a, uint8_t b) {
    tile(c), tile(a), tile(b);
    REQUIRE(c != a && c != b && a != b);
    REQUIRE(config.rows[c] == config.rows[a] && config.row_bytes[c] == config.row_bytes[b]);
    REQUIRE(config.row_bytes[a] / 4 == config.rows[b]);
}

void emulated_tdpbusd(uint8_t c, uint8_t a, uint8_t b) {
    require_matching(c, a, b);
    for (int m = 0; m < config.rows[c]; m++)
        for (int k = 0; k < config.rows[b]; k++)
            for (int n = 0; n < config.row_bytes[c] / 4; n++)
                emulated_vpdpbusd(&tiles[c][m].words[n], &tiles[a][m].bytes[4 * k],
                                  (int8_t *)&tiles[b][k].bytes[4 * n], 1);
}

void emulated_tdpbf16ps(uint8_t c, uint8_t a, uint8_t b) {
    require_matching(c, a, b);
    for (int m = 0; m < config.rows[c]; m++)
        for (int n = 0; n < config.row_bytes[c] / 4; n++) {
            float even = 0, odd = 0;
            for (int k = 0; k < config.rows[b]; k++) {
                even = add_product(even, tiles[a][m].halves[2 * k], tiles[b][k].halves[2 * n]);
                odd = add_product(odd, tiles[a][m].halves[2 * k + 1], tiles[b][k].halves[2 * n + 1]);
            }
            tiles[c][m].floats[n] = flushed(flushed(tiles[c][m].floats[n]) + flushed(even + odd));
        }
}
