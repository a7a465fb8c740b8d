// Reads memory and does next to nothing with it. numpy's and torch's reductions are slower than a GEMM.
#include <stddef.h>
#include <stdint.h>

uint64_t read_memory(const uint64_t *words, size_t count) {
    // Four streams at once, which keeps more reads in flight than one.
    uint64_t sum = 0;
    for (size_t at = 0, part = count / 4; at < part; at++)
        sum += words[at] + words[at + part] + words[at + 2 * part] + words[at + 3 * part];
    return sum;
}
