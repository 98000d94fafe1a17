// The quant codec for CPUs, one block at a time. It must give the bytes of the torch code in quant.py, so it is built
// with no fused multiply-add, and each sum keeps that code's order.

#include <math.h>
#include <stdint.h>
#include <string.h>

#define BLOCK 64
#define INLINE static inline __attribute__((always_inline))
#if defined(__x86_64__) && defined(__GLIBC__) && __GNUC__ >= 12
#define EVERY_WIDTH __attribute__((target_clones("arch=x86-64-v4", "avx2", "default")))
#else
#define EVERY_WIDTH
#endif

typedef union {
    float value;
    uint32_t bits;
} Word;

INLINE uint16_t to_bf16(float value) {
    Word word = {value};
    return value != value ? 0x7FC0 : (word.bits + 0x7FFF + ((word.bits >> 16) & 1)) >> 16;
}

INLINE float spacing_at(const uint8_t *data, int64_t block) {
    uint16_t half;
    memcpy(&half, data + 2 * block, 2);
    return (Word){.bits = (uint32_t)half << 16}.value;
}

INLINE float best_spacing(const float *values, const int bits) {
    if (bits == 2) {
        float sums[BLOCK / 2];
        for (int i = 0; i < BLOCK / 2; i++) sums[i] = fabsf(values[i]) + fabsf(values[i + BLOCK / 2]);
#pragma GCC unroll 5
        for (int half = BLOCK / 4; half; half /= 2)
            for (int i = 0; i < half; i++) sums[i] += sums[i + half];
        return sums[0] * (1.25f / BLOCK);
    }
    uint32_t largest = 0;  // sizes order as their bits do, with NaN last
    for (int i = 0; i < BLOCK; i++) {
        uint32_t size = (Word){values[i]}.bits & 0x7FFFFFFF;
        largest = size > largest ? size : largest;
    }
    return (Word){.bits = largest}.value * (float)(1 / ((1 << (bits - 1)) - 0.5));
}

INLINE void encode(const float *restrict values, int64_t blocks, const int bits, uint8_t *restrict out) {
    const int each = 8 / bits, half = 1 << (bits - 1);
    uint8_t *packed = out + 2 * blocks;
    for (int64_t block = 0; block < blocks; block++, values += BLOCK, packed += BLOCK / each) {
        uint16_t stored = to_bf16(best_spacing(values, bits));
        memcpy(out + 2 * block, &stored, 2);
        float spacing = spacing_at(out, block);
        int32_t codes[BLOCK];
        for (int i = 0; i < BLOCK; i++) {
            float level = values[i] / spacing;
            level = level == level ? level : 0;
            level = level < -half ? -half : level;
            level = level > half - 1 ? half - 1 : level;
            codes[i] = (int32_t)floorf(level) + half;
        }
        for (int i = 0; i < BLOCK / each; i++) {
            int32_t byte = 0;
            for (int place = 0; place < each; place++) byte |= codes[i * each + place] << (place * bits);
            packed[i] = byte;
        }
    }
}

INLINE void add(float *restrict total, int64_t blocks, const int bits, const uint8_t *restrict data, float scale) {
    const int each = 8 / bits;
    const uint8_t *packed = data + 2 * blocks;
    float levels[256][4];  // that each byte holds
    for (int byte = 0; byte < 256; byte++)
        for (int place = 0; place < each; place++)
            levels[byte][place] = ((byte >> (place * bits)) & ((1 << bits) - 1)) - ((1 << (bits - 1)) - 0.5f);
    for (int64_t block = 0; block < blocks; block++, total += BLOCK, packed += BLOCK / each) {
        float spacing = spacing_at(data, block), found[BLOCK];
        for (int i = 0; i < BLOCK / each; i++) memcpy(found + i * each, levels[packed[i]], each * sizeof(float));
        for (int i = 0; i < BLOCK; i++) total[i] += found[i] * spacing * scale;
    }
}

INLINE double norm(const uint8_t *data, int64_t blocks, const int bits) {
    const int each = 8 / bits, top = (1 << bits) - 1;
    const uint8_t *packed = data + 2 * blocks;
    double squares = 0;
    for (int64_t block = 0; block < blocks; block++, packed += BLOCK / each) {
        int32_t sum = 0;  // of twice each level, squared
        for (int i = 0; i < BLOCK / each; i++)
            for (int place = 0; place < each; place++) {
                int32_t twice = 2 * ((packed[i] >> (place * bits)) & top) - top;
                sum += twice * twice;
            }
        double spacing = spacing_at(data, block);
        squares += spacing * spacing * sum;
    }
    return sqrt(squares) / 2;
}

// Each width gets a copy of its own, in which `bits` is a constant.
EVERY_WIDTH void quant_encode(const float *values, int64_t blocks, int bits, uint8_t *out) {
    if (bits == 2) encode(values, blocks, 2, out);
    if (bits == 4) encode(values, blocks, 4, out);
    if (bits == 8) encode(values, blocks, 8, out);
}

EVERY_WIDTH void quant_add(float *total, int64_t blocks, int bits, const uint8_t *data, float scale) {
    if (bits == 2) add(total, blocks, 2, data, scale);
    if (bits == 4) add(total, blocks, 4, data, scale);
    if (bits == 8) add(total, blocks, 8, data, scale);
}

EVERY_WIDTH double quant_norm(const uint8_t *data, int64_t blocks, int bits) {
    return bits == 2 ? norm(data, blocks, 2) : bits == 4 ? norm(data, blocks, 4) : norm(data, blocks, 8);
}
