// The kernels, written once. A file for each instruction set defines these primitives, then includes this.
//
//   LANES                    floats in a vector
//   TILE_VECTORS             vectors of outputs in a panel
//   TILE_ROWS, INT4_TILE_ROWS, ATTENTION_ROWS
//                            rows whose sums fit in the registers
//   sum_each(a, b, c, d)     the sum of each vector's lanes
//   from_uint4, from_e2m1    the value of each lane's lowest four bits
//   add_dots(partial, n, x)  adds, in each lane, four unsigned nibbles (one in each byte) times four int8
//                            inputs. Up to eight calls may stand between `begin_dots` and `end_dots`.
#include "vector.h"
#include "weights.h"
#include "four_bit.h"
#include "gemm.h"
#include "elementwise.h"
#include "attention.h"
#include "sampling.h"
#include "delta_rule.h"

const Backend BACKEND = {
    BACKEND_NAME,     PANEL,  pack,   quantize,         gemm,       add_norm, silu_multiply,
    rotate_and_store, attend, sample, sigmoid_multiply, delta_rule,
};
