// Compiled once for each instruction set, which QM_ISA and QM_ISA_HEADER name.
#include "math/attention.h"
#include "math/entry_attention.h"
#include "math/float_product.h"
#include "math/integer_product.h"
#include "math/low_rank.h"
#include "math/recurrent.h"
#include "math/rotated_product.h"
#include "math/rotation.h"
#include "math/rounding.h"
#include "math/rowwise.h"

namespace qm {
namespace {

void multiply(const Matrix& matrix, int panel, const Input& input, float* sums) {
  std::memset(sums, 0, sizeof(float) * kPanel * input.tokens);
  if (input.quantized && matrix.rotation.is_coarse)
    return multiply_rotated(matrix, panel, input, sums);
  input.quantized ? multiply_integers(matrix, panel, input, false, sums) : multiply_floats(matrix, panel, input, sums);
}

#ifdef QM_AMX
// Groups of 16 have twice the scaling to do, and gain nothing from tiles. A coarse matrix has no kernel for them.
void multiply_with_tiles(const Matrix& matrix, int panel, const Input& input, float* sums) {
  if (!input.quantized || input.tokens < kLeastTileTokens || matrix.stretch < kBlock || matrix.rotation.is_coarse)
    return multiply(matrix, panel, input, sums);
  const Tiles tiles(kTileTokens);
  std::memset(sums, 0, sizeof(float) * kPanel * input.tokens);
  multiply_integers(matrix, panel, input, true, sums);
}
#endif

}  // namespace

#define QM_JOIN(isa, suffix) isa##suffix
#define QM_TABLE(isa) QM_JOIN(isa, _kernels)

extern constexpr Kernels QM_TABLE(QM_ISA) = {
    .quantize = quantize,
    .rotate = rotate,
    .quantize_rotated = quantize_rotated,
    .multiply = multiply,
    .read_row = read_row,
    .reduce = reduce,
    .expand = expand,
    .round = round_panel,
    .norm = norm,
    .add = add,
    .add_scaled = add_scaled,
    .dot = dot_floats,
    .activate = activate,
    .scale = scale,
    .rope = rope,
    .store_kv = store_kv,
    .copy_kv = copy_kv,
    .attend = attend,
    .attend_entries = attend_entries,
    .merge = merge,
    .finish = finish,
    .convolve = convolve,
    .scan = scan_head,
};

#ifdef QM_AMX
extern constexpr Kernels amx_kernels = [] {
  Kernels kernels = QM_TABLE(QM_ISA);
  kernels.multiply = multiply_with_tiles;
  return kernels;
}();
#endif

}  // namespace qm
