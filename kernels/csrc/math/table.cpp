// Compiled once for each instruction set, which QM_ISA and QM_ISA_HEADER name.
#include "math/attention.h"
#include "math/float_product.h"
#include "math/integer_product.h"
#include "math/low_rank.h"
#include "math/recurrent.h"
#include "math/rounding.h"
#include "math/rowwise.h"

namespace qm {
namespace {

void multiply(const Matrix& matrix, int panel, const Input& input, float* sums) {
  std::memset(sums, 0, sizeof(float) * kPanel * input.tokens);
  (input.quantized ? multiply_integers : multiply_floats)(matrix, panel, input, sums);
}

}  // namespace

#define QM_JOIN(isa, suffix) isa##suffix
#define QM_TABLE(isa) QM_JOIN(isa, _kernels)

extern const Kernels QM_TABLE(QM_ISA) = {
    .quantize = quantize,
    .multiply = multiply,
    .read_row = read_row,
    .reduce = reduce,
    .expand = expand,
    .round = round_panel,
    .norm = norm,
    .add = add,
    .activate = activate,
    .scale = scale,
    .rope = rope,
    .store_kv = store_kv,
    .attend = attend,
    .merge = merge,
    .finish = finish,
    .convolve = convolve,
    .scan = scan_head,
};

}  // namespace qm
