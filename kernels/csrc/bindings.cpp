// quantmesh_kernels._native. quantmesh_kernels/_native.pyi declares the same names.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "dispatch.h"
#include "likeliest.h"
#include "program.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace qm {
namespace {

using Bytes = nb::ndarray<const uint8_t, nb::c_contig, nb::device::cpu>;
using TypedBytes = std::pair<Bytes, Type>;
using Levels = std::map<std::string, std::tuple<TypedBytes, int, int>>;

Buffer view(const TypedBytes& array) { return {{array.first.data(), array.first.size()}, array.second}; }

std::map<std::string, LevelBuffer> view(const Levels& levels) {
  std::map<std::string, LevelBuffer> views;
  for (const auto& [name, level] : levels)
    views[name] = {view(get<0>(level)), get<1>(level), get<2>(level)};
  return views;
}

// Keeps its arrays alive.
struct HeldMatrix : CheckedMatrix {
  HeldMatrix(int rows, int columns, int bits, TypedBytes codes, Levels levels, int zero, std::vector<float> table,
             int rotation)
      : CheckedMatrix(rows, columns, bits, view(codes), view(levels), zero, table, rotation),
        held_codes(std::move(codes)),
        held_levels(std::move(levels)) {}

  TypedBytes held_codes;
  Levels held_levels;
};

template <class T>
using Floats = nb::ndarray<T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using AdapterArrays = std::map<std::string, std::tuple<int, Floats<const float>, Floats<const float>>>;

// Keeps its matrices and adapters alive.
struct HeldProgram : Program {
  using Program::Program;
  using Projections = std::vector<std::tuple<nb::object, std::vector<float>, std::string>>;  // an empty name is none
  using Staged = std::tuple<nb::object, std::vector<float>, std::vector<int32_t>, bool>;
  using Experts = std::vector<std::vector<Staged>>;

  const Matrix& hold(nb::object matrix) {
    require(nb::isinstance<HeldMatrix>(matrix), "not a matrix");
    return nb::cast<const HeldMatrix&>(held.emplace_back(std::move(matrix)));
  }
  std::vector<Projection> hold(Projections from, Id x) {
    std::vector<Projection> projections;
    for (auto& [object, bias, name] : from) {
      const Matrix& matrix = hold(object);
      projections.push_back({&matrix, std::move(bias), name.empty() ? -1 : add_adapter_target(name, matrix, x)});
    }
    return projections;
  }
  StagedProjection hold(Staged from) {
    auto& [matrix, bias, permutation, quantized] = from;
    return {{&hold(matrix), std::move(bias)}, std::move(permutation), quantized};
  }
  std::vector<Expert> hold(Experts from) {
    std::vector<Expert> experts(from.size());
    for (size_t i = 0; i < from.size(); i++)
      for (Staged& part : from[i])
        experts[i].push_back(hold(std::move(part)));
    return experts;
  }

  void add_held_adapter(int number, AdapterArrays arrays) {
    std::map<std::string, LowRank> by_name;
    for (const auto& [name, parts] : arrays) {
      const auto& [rank, down, up] = parts;
      by_name[name] = {rank, {down.data(), down.size()}, {up.data(), up.size()}};
    }
    add_adapter(number, by_name);
    held_adapters[number] = std::move(arrays);
  }
  void remove_held_adapter(int number) {
    remove_adapter(number);
    held_adapters.erase(number);
  }

  std::vector<nb::object> held;
  std::map<int, AdapterArrays> held_adapters;
};

using Ids = std::vector<int32_t>;
using AnyArray = nb::ndarray<nb::ro, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Output = nb::ndarray<float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

void run(HeldProgram& program, const std::map<std::string, AnyArray>& batch,
         const std::map<std::string, Output>& outputs) {
  NamedArrays arrays;
  for (const auto& [name, array] : batch) {
    if (array.dtype() == nb::dtype<float>()) {
      arrays.floats[name] = {static_cast<const float*>(array.data()), array.size()};
    } else {
      require(array.dtype() == nb::dtype<int32_t>(), "a batch's arrays are int32 or float32");
      const auto* data = static_cast<const int32_t*>(array.data());
      arrays.ints[name].assign(data, data + array.size());
    }
  }
  std::map<std::string, std::span<float>> results;
  for (const auto& [name, output] : outputs)
    results[name] = {output.data(), output.size()};
  const nb::gil_scoped_release released;
  program.run(std::move(arrays), results);
}

using Shorts = nb::ndarray<const uint16_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

// An empty array stands for none. kernels.h describes each.
void round_panel(const std::string& instruction_set, Floats<const float> values, Shorts feedback,
                 Floats<const float> importance, const Ids& ends, int bits, Floats<const float> table,
                 Floats<const float> ratios, Floats<const float> units, int most_units,
                 Floats<const float> given_scales, Floats<const float> given_zeros, Floats<float> codes,
                 Floats<float> scales, Floats<float> losses) {
  const size_t columns = importance.size();
  const size_t pieces = ends.size();
  const auto data = [](const auto& array, size_t size) {
    require(array.size() == size || !array.size(), "an array does not fit the panel");
    return array.size() ? array.data() : nullptr;
  };
  require(columns && columns <= kMaxExtent && pieces && size_t(ends.back()) == columns,
          "the pieces do not fit the panel");
  for (size_t i = 0; i < pieces; i++) {
    const int64_t count = int64_t(ends[i]) - (i ? ends[i - 1] : 0);
    require(count >= 1 && count <= kMostPiece, "a piece's size is out of range");
  }
  require(bits >= 1 && bits <= (table.size() ? 4 : 8), "the codes' width is out of range");
  const Rounding job{data(values, columns * kPanel),
                     int(columns),
                     reinterpret_cast<const Half*>(data(feedback, columns * (columns - 1) / 2)),
                     importance.data(),
                     ends.data(),
                     int(pieces),
                     bits,
                     data(table, 16),
                     ratios.data(),
                     int(ratios.size()),
                     data(units, pieces * kPanel),
                     most_units,
                     data(given_scales, columns * kPanel),
                     data(given_zeros, columns * kPanel),
                     data(codes, columns * kPanel),
                     data(scales, pieces * kPanel),
                     data(losses, kPanel)};
  require(job.values && job.codes && job.scales && job.losses && !job.given_scales == !job.given_zeros,
          "an array is missing");
  const Kernels& kernels = kernels_for(instruction_set);
  const nb::gil_scoped_release released;
  const auto scratch = std::make_unique_for_overwrite<float[]>(columns * (kPanel + kMostPiece));
  kernels.round(job, scratch.get());
}

nb::dict likeliest(Floats<const float> logits, int count, float sharpness) {
  nb::dict shares;
  for (const auto& [token, share] : likeliest_tokens({logits.data(), logits.size()}, count, sharpness))
    shares[nb::int_(token)] = share;
  return shares;
}

// A checkout compiles one set, and may later be run on another processor. Raises if it cannot run there, and warns if
// it would be slower than it need be.
std::vector<std::string> checked_instruction_sets() {
  const std::vector<std::string> names = instruction_sets();
  const std::string best = best_instruction_set();
  if (!names.empty() && names.front() == best)
    return names;

  const std::string message = "quantmesh's kernels were compiled for another processor, and this one's are " + best +
                              ": run `make install KERNELS=all` in the checkout";
  if (names.empty())
    throw std::runtime_error(message);
  if (PyErr_WarnEx(PyExc_RuntimeWarning, message.c_str(), 1) < 0)
    throw nb::python_error();
  return names;
}

}  // namespace

NB_MODULE(_native, module) {
  using Self = HeldProgram;
  nb::set_leak_warnings(false);  // a daemon thread may still hold a program when the interpreter exits

  module.def("instruction_sets", checked_instruction_sets);
  module.def("likeliest_tokens", likeliest);
  module.def("round_panel", round_panel);

  nb::enum_<Type>(module, "Type")
      .value("float32", Type::kFloat32)
      .value("float16", Type::kFloat16)
      .value("bfloat16", Type::kBFloat16)
      .value("uint8", Type::kUint8)
      .value("int8", Type::kInt8)
      .value("int16", Type::kInt16)
      .value("float8_e4m3fn", Type::kE4M3)
      .value("float8_e8m0fnu", Type::kE8M0);
  nb::enum_<Activation>(module, "Activation")
      .value("identity", Activation::kNone)
      .value("silu", Activation::kSilu)
      .value("gelu_tanh", Activation::kGeluTanh)
      .value("sigmoid", Activation::kSigmoid)
      .value("relu_squared", Activation::kReluSquared)
      .value("clamped_swiglu", Activation::kClampedSwiglu)
      .value("gelu", Activation::kGelu)
      .value("limited_swiglu", Activation::kLimitedSwiglu)
      .value("capped_swiglu", Activation::kCappedSwiglu)
      .value("signed_root", Activation::kSignedRoot)
      .value("root_softplus", Activation::kRootSoftplus);

  using Vector = std::vector<float>;
  nb::class_<Scoring>(module, "Scoring").def(nb::init<float, float, Vector, bool, bool>());
  nb::class_<Routing>(module, "Routing")
      .def(nb::init<int, bool, float, bool, Vector, int, int, Vector, bool, Vector>(), "active"_a, "renormalize"_a,
           "epsilon"_a, "sigmoid"_a, "bias"_a, "groups"_a, "active_groups"_a, "scales"_a, "is_scored"_a = false,
           "by_token"_a = Vector());
  using MaybeId = std::optional<int>;
  nb::class_<AttentionExtras>(module, "AttentionExtras")
      .def(nb::init<MaybeId, int, MaybeId, MaybeId, Vector, MaybeId>(), "chosen"_a = nb::none(), "period"_a = 0,
           "entries"_a = nb::none(), "features"_a = nb::none(), "distance_table"_a = Vector(), "sinks"_a = nb::none());
  nb::class_<NgramHash>(module, "NgramHash").def(nb::init<std::vector<uint64_t>, std::vector<uint64_t>, int>());

  nb::class_<HeldMatrix>(module, "Matrix")
      .def(nb::init<int, int, int, TypedBytes, Levels, int, std::vector<float>, int>())
      .def_prop_ro("rotation", [](const HeldMatrix& matrix) { return matrix.rotation.size; })
      .def_prop_ro("is_coarse", [](const HeldMatrix& matrix) { return matrix.rotation.is_coarse; })
      .def_prop_ro("fits_int8", [](const HeldMatrix& matrix) { return matrix.fits_int8(); });

  nb::class_<Communicator>(module, "Communicator")
      .def(
          "__init__",
          [](Communicator* self, int rank, int ranks, Floats<float> memory, Communicator::Transfer transfer) {
            new (self) Communicator(rank, ranks, {memory.data(), memory.size()}, std::move(transfer));
          },
          "rank"_a, "ranks"_a, "memory"_a.noconvert(), "transfer"_a.none(), nb::keep_alive<1, 4>())
      .def("exchange",
           [](Communicator& self, Floats<const float> contribution) {
             const nb::gil_scoped_release released;
             self.exchange({contribution.data(), contribution.size()}, contribution.size());
             return self.set();
           })
      .def("abort", &Communicator::abort);

  nb::class_<Pool>(module, "Pool")
      .def(nb::init<int>())
      .def_rw("trace", &Pool::trace, nb::for_setter(nb::arg().none()))
      .def("want", &Pool::want)
      .def("take_progress", &Pool::take_progress);

  using WritableBytes = nb::ndarray<uint8_t, nb::c_contig, nb::device::cpu>;
  nb::class_<CacheMemory>(module, "CacheMemory")
      .def_prop_ro("item_bytes", &CacheMemory::item_bytes)
      .def(
          "read",
          [](const CacheMemory& self, int item, const WritableBytes& bytes) {
            const nb::gil_scoped_release released;
            self.read(item, {bytes.data(), bytes.size()});
          },
          "item"_a, "bytes"_a.noconvert())
      .def("write", [](const CacheMemory& self, int item, const Bytes& bytes) {
        const nb::gil_scoped_release released;
        self.write(item, {bytes.data(), bytes.size()});
      });

  nb::class_<Self>(module, "Program")
      .def(
          "__init__",
          [](Self* self, const std::string& instruction_set, Pool& pool, int tokens, int pages, int state_slots,
             Type kv_type) {
            new (self) Self(kernels_for(instruction_set), pool, {tokens, pages, state_slots, kv_type});
          },
          nb::keep_alive<1, 3>())
      .def("embed", [](Self& self, nb::object table, int first,
                       int vocabulary) { return self.embed(self.hold(table), first, vocabulary); })
      .def("linear", [](Self& self, int x, const Ids& xs,
                        Self::Projections all) { return self.linear(x, xs, self.hold(all, x)); })
      .def("gated_linear",
           [](Self& self, int x, const Ids& xs, Self::Projections all, Activation activation) {
             return self.gated_linear(x, xs, self.hold(all, x), activation);
           })
      .def("linear_by_head", [](Self& self, int x, Self::Staged part,
                                int heads) { return self.linear_by_head(x, self.hold(std::move(part)), heads); })
      .def("concat", &Self::concat)
      .def("input", &Self::input)
      .def("overlay", &Self::overlay)
      .def("select", &Self::select)
      .def("permute", &Self::permute)
      .def("rotate", &Self::rotate)
      .def("quantize", &Self::quantize)
      .def("norm", &Self::norm)
      .def("add", &Self::add)
      .def("scale", &Self::scale)
      .def("clamp", &Self::clamp)
      .def("scale_by_position", &Self::scale_by_position)
      .def("choose_by_length", &Self::choose_by_length)
      .def("rope_table", &Self::rope_table)
      .def("rope", &Self::rope)
      .def("kv_cache", &Self::kv_cache)
      .def("attention", &Self::attention)
      .def("attend_selected", &Self::attend_selected)
      .def("state_cache", &Self::state_cache)
      .def("causal_conv", &Self::causal_conv)
      .def("scan", &Self::scan)
      .def("gate", &Self::gate)
      .def("route", &Self::route)
      .def("moe",
           [](Self& self, int x, int chosen, int weights, Self::Experts experts, Activation activation) {
             return self.moe(x, chosen, weights, self.hold(std::move(experts)), activation);
           })
      .def("constant", &Self::constant)
      .def("activate", &Self::activate)
      .def("dot_heads", &Self::dot_heads)
      .def("weighted_sum", &Self::weighted_sum, "parts"_a, "weights"_a, "width"_a, "onto"_a.none())
      .def("softmax", &Self::softmax)
      .def("sinkhorn", &Self::sinkhorn)
      .def("clip_length", &Self::clip_length)
      .def("scale_by_log_position", &Self::scale_by_log_position)
      .def("rope_at_end", &Self::rope_at_end)
      .def("entry_cache", &Self::entry_cache)
      .def("store_entries", &Self::store_entries)
      .def("choose_entries", &Self::choose_entries)
      .def("pool_groups", &Self::pool_groups)
      .def("embed_ngrams",
           [](Self& self, std::vector<std::pair<int64_t, nb::object>> given, NgramHash hash, int state) {
             std::vector<std::pair<int64_t, const Matrix*>> parts;
             for (auto& [first_row, table] : given)
               parts.emplace_back(first_row, &self.hold(table));
             return self.embed_ngrams(std::move(parts), std::move(hash), state);
           })
      .def("all_reduce", &Self::all_reduce, nb::keep_alive<1, 3>())
      .def("all_gather", &Self::all_gather, nb::keep_alive<1, 4>())
      .def("add_adapter", &Self::add_held_adapter)
      .def("remove_adapter", &Self::remove_held_adapter)
      .def("finish", &Self::finish)
      .def("output_shapes", &Self::output_shapes)
      .def("op_count", &Self::op_count)
      .def(
          "share_caches", [](Self& self, const Self& owner) { self.share_caches(owner); }, nb::keep_alive<1, 2>())
      .def_prop_ro("pages", &Self::pages)
      .def_prop_ro("state_slots", &Self::state_slots)
      .def("trim_cache", &Self::trim_cache, nb::call_guard<nb::gil_scoped_release>())
      .def("run", run, "batch"_a, "outputs"_a.noconvert());
}

}  // namespace qm
