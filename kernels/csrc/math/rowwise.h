// Ops on one row of floats.
#pragma once

#include "math/vector.h"

namespace qm {
namespace {

void norm(const float* x, const float* weight, const float* bias, float epsilon, bool centre, int n, float* out) {
  F total = {};
  F squares = {};
  if (centre)
    for_each_vector(n, [&](auto at) QM_LAMBDA { total += at.load(x); });
  const float mean = fold(total, plus) / n;
  for_each_vector(n, [&](auto at) QM_LAMBDA {
    at.store(out, at.load(x) - mean);
    const F centred = at.load(out);  // read back, so that lanes past the end are zero again
    squares = fma(centred, centred, squares);
  });
  const float inverse = 1 / __builtin_sqrtf(fold(squares, plus) / n + epsilon);
  for_each_vector(n, [&](auto at) QM_LAMBDA {
    at.store(out, fma(at.load(out) * inverse, at.load(weight), bias ? at.load(bias) : F{}));
  });
}

void add(const float* a, const float* b, int n, float* out) {
  for_each_vector(n, [&](auto at) QM_LAMBDA { at.store(out, at.load(a) + at.load(b)); });
}

void add_scaled(const float* x, float factor, int n, float* into) {
  for_each_vector(n, [&](auto at) QM_LAMBDA { at.store(into, fma(at.load(x), splat(factor), at.load(into))); });
}

float dot_floats(const float* a, const float* b, int n) {
  F sum = {};
  for_each_vector(n, [&](auto at) QM_LAMBDA { sum = fma(at.load(a), at.load(b), sum); });
  return fold(sum, plus);
}

// These two activations take a few values for each token, so they need no vectors.
float signed_root(float x) {
  return x == 0 ? 0 : __builtin_copysignf(__builtin_sqrtf(larger(1e-6f, __builtin_fabsf(x))), x);
}
float root_softplus(float x) { return __builtin_sqrtf(x > 20 ? x : __builtin_log1pf(__builtin_expf(x))); }

// A NaN passes each comparison.
QM_INLINE F within(F x, float limit) { return x > limit ? splat(limit) : x < -limit ? splat(-limit) : x; }

// The normal distribution function, within 1e-7, by formula 7.1.26 of Abramowitz and Stegun.
QM_INLINE F normal_distribution(F x) {
  const F t = 1.0f / fma(x < 0.0f ? -x : x, splat(0.3275911f * 0.70710678f), splat(1.0f));
  F series = splat(1.061405429f);
  constexpr float kTerms[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
  QM_UNROLL for (float term : kTerms) series = fma(series, t, splat(term));
  const F tail = 0.5f * t * series * exp(-0.5f * x * x);
  return x < 0.0f ? tail : 1.0f - tail;
}

void activate(const float* x, Activation activation, const float* factor, int n, float* out) {
  if (activation == Activation::kSignedRoot || activation == Activation::kRootSoftplus) {
    const auto function = activation == Activation::kSignedRoot ? signed_root : root_softplus;
    for (int i = 0; i < n; i++)
      out[i] = function(x[i]) * (factor ? factor[i] : 1);
    return;
  }
  for_each_vector(n, [&](auto at) QM_LAMBDA {
    F y = at.load(x);
    if (activation == Activation::kSilu)
      y /= exp(-y) + 1.0f;
    if (activation == Activation::kSigmoid)
      y = 1.0f / (exp(-y) + 1.0f);
    // (1 + tanh u) / 2 is the logistic function of 2u
    if (activation == Activation::kGeluTanh)
      y /= exp(-1.59576912f * (y + 0.044715f * y * y * y)) + 1.0f;
    if (activation == Activation::kGelu)
      y *= normal_distribution(y);
    if (activation == Activation::kReluSquared)
      y = y < 0.0f ? F{} : y * y;
    F other = factor ? at.load(factor) : splat(1.0f);
    if (activation == Activation::kClampedSwiglu) {  // a NaN passes each comparison
      const F limit = splat(7.0f);
      y = y > limit ? limit : y;
      y /= exp(-1.702f * y) + 1.0f;
      if (factor)
        other = within(other, 7.0f) + 1.0f;
    }
    if (activation == Activation::kLimitedSwiglu) {
      y = y > 10.0f ? splat(10.0f) : y;
      y /= exp(-y) + 1.0f;
      other = within(other, 10.0f);
    }
    if (activation == Activation::kCappedSwiglu) {
      y = soft_cap(y, 4.0f) / (exp(-y) + 1.0f);
      if (factor)
        other = soft_cap(other, 25.0f);
    }
    at.store(out, y * other);
  });
}

void scale(const float* x, float factor, float cap, int n, float* out) {
  for_each_vector(n, [&](auto at) QM_LAMBDA {
    const F y = at.load(x) * factor;
    at.store(out, cap ? soft_cap(y, cap) : y);
  });
}

void rope(const float* x, const float* table, int pairs, int head_size, int heads, float* out) {
  for (int head = 0; head < heads; head++, x += head_size, out += head_size) {
    for_each_vector(pairs, [&](auto at) QM_LAMBDA {
      const F a = at.load(x);
      const F b = at.load(x + pairs);
      const F cos = at.load(table);
      const F sin = at.load(table + pairs);
      at.store(out, a * cos - b * sin);
      at.store(out + pairs, b * cos + a * sin);
    });
    for (int i = 2 * pairs; i < head_size; i++)
      out[i] = x[i];
  }
}

}  // namespace
}  // namespace qm
