// The XLA FFI handlers, which pass XLA's buffers to the kernels.
#include "attention.h"
#include "delta_net.h"
#include "matmul.h"
#include "rowwise.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;
using ffi::AnyBuffer;
using ffi::Error;
using Integers = ffi::Buffer<ffi::S32>;
using Numbers = ffi::Buffer<ffi::F32>;

static ThreadPool* threads;  // Never freed, since its workers never end.

extern "C" void start_threads(int count) { threads = threads ? threads : new ThreadPool(count); }

template <class T>
static T* as(const AnyBuffer& buffer) {
  return static_cast<T*>(buffer.untyped_data());
}

template <class X, class W, class Y>
static Error matmul_as(AnyBuffer x, AnyBuffer w, AnyBuffer y) {
  matmul::run(*threads, as<X>(x), as<W>(w), as<Y>(y), x.dimensions()[0], x.dimensions()[1], w.dimensions()[0]);
  return Error::Success();
}

static Error matmul_handler(AnyBuffer x, AnyBuffer w, ffi::Result<AnyBuffer> y) {
  auto types_are = [&](ffi::DataType a, ffi::DataType b, ffi::DataType c) {
    return x.element_type() == a && w.element_type() == b && y->element_type() == c;
  };
  if (types_are(ffi::BF16, ffi::BF16, ffi::BF16)) {
    return matmul_as<Bfloat16, Bfloat16, Bfloat16>(x, w, *y);
  }
  if (types_are(ffi::BF16, ffi::BF16, ffi::F32)) {
    return matmul_as<Bfloat16, Bfloat16, float>(x, w, *y);
  }
  if (types_are(ffi::F32, ffi::F32, ffi::F32)) {
    return matmul_as<float, float, float>(x, w, *y);
  }
  if (types_are(ffi::F32, ffi::S8, ffi::F32)) {
    return matmul_as<float, int8_t, float>(x, w, *y);
  }
  return Error::InvalidArgument("the native matmul has no version for these types");
}

// Calls `kernel` with a number of the buffer's type, from which it can take that type.
template <class Kernel>
static Error with_type_of(const AnyBuffer& buffer, Kernel kernel) {
  if (buffer.element_type() == ffi::BF16) {
    kernel(Bfloat16{});
  } else if (buffer.element_type() == ffi::F32) {
    kernel(float{});
  } else {
    return Error::InvalidArgument("the native kernel has no version for this type");
  }
  return Error::Success();
}

static Error grouped_matmul_handler(AnyBuffer x, AnyBuffer w, Integers experts, Integers num_used,
                                    ffi::Result<AnyBuffer> y) {
  const Index rows = num_used.typed_data()[0];
  const Index out_features = w.dimensions()[1];
  return with_type_of(x, [&](auto number) {
    using T = decltype(number);
    matmul::run_grouped(*threads, as<T>(x), as<T>(w), as<T>(*y), experts.typed_data(), rows, x.dimensions()[1],
                        out_features);
    // Leftover bits could be subnormal numbers, which would slow the activation down.
    std::fill(as<T>(*y) + rows * out_features, as<T>(*y) + y->element_count(), T{});
  });
}

static Error rms_norm_handler(AnyBuffer x, AnyBuffer scale, float eps, float offset, ffi::Result<AnyBuffer> y) {
  const Index width = scale.element_count();
  return with_type_of(x, [&](auto number) {
    using T = decltype(number);
    rowwise::rms_norm(*threads, as<T>(x), as<T>(scale), as<T>(*y), x.element_count() / width, width, eps, offset);
  });
}

static Error activate_handler(AnyBuffer x, float slope, float cubic, float limit, float up_offset,
                              ffi::Result<AnyBuffer> y) {
  const Index width = y->dimensions().back();
  return with_type_of(x, [&](auto number) {
    using T = decltype(number);
    rowwise::activate(*threads, as<T>(x), as<T>(*y), y->element_count() / width, width,
                      {slope, cubic, limit, up_offset});
  });
}

// The pool is updated in place, so its argument is the same as the result.
static Error attention_handler(AnyBuffer qkv, AnyBuffer, Integers offsets, Integers lengths, Integers slots,
                               Integers table, Numbers cos, Numbers sin, Numbers kv_scales, Numbers sinks,
                               int64_t page_size, int64_t window, float scale, bool has_rope, bool is_fp8,
                               bool has_sinks, ffi::Result<AnyBuffer> output, ffi::Result<AnyBuffer> pool) {
  auto shape = output->dimensions();
  attention::Batch batch;
  batch.tokens = shape[0];
  batch.kv_heads = shape[1];
  batch.group = shape[2];
  batch.dim = shape[3];
  batch.page_size = page_size;
  batch.rows = lengths.dimensions()[0];
  batch.table_width = table.dimensions()[1];
  batch.window = window;
  batch.offsets = offsets.typed_data();
  batch.lengths = lengths.typed_data();
  batch.slots = slots.typed_data();
  batch.table = table.typed_data();
  batch.cos = has_rope ? cos.typed_data() : nullptr;
  batch.sin = has_rope ? sin.typed_data() : nullptr;
  batch.sinks = has_sinks ? sinks.typed_data() : nullptr;
  batch.scale = scale;
  batch.key_scale = is_fp8 ? kv_scales.typed_data()[0] : 1;
  batch.value_scale = is_fp8 ? kv_scales.typed_data()[1] : 1;
  if (batch.dim % 8 || batch.dim > attention::kMaxDim) {
    return Error::InvalidArgument("native attention has no version for this head size");
  }
  return with_type_of(qkv, [&](auto number) {
    using T = decltype(number);
    if (is_fp8) {
      attention::run(*threads, batch, as<T>(qkv), as<kv_pool::Fp8Word>(*pool), as<T>(*output));
    } else {
      attention::run(*threads, batch, as<T>(qkv), as<T>(*pool), as<T>(*output));
    }
  });
}

// The matrices and the tails are updated in place, so their arguments are the same as their results.
static Error delta_net_handler(AnyBuffer qkvz, Numbers ba, AnyBuffer conv, Numbers log_rates, Numbers step_biases,
                               AnyBuffer norm_scale, Numbers, Numbers, Integers row_offsets, Integers sizes,
                               Integers sources, Integers destinations, float eps, ffi::Result<AnyBuffer> output,
                               ffi::Result<Numbers> matrices, ffi::Result<Numbers> tails) {
  delta_net::Layer layer;
  layer.tokens = qkvz.dimensions()[0];
  layer.rows = row_offsets.element_count() - 1;
  layer.key_heads = log_rates.dimensions()[0];
  layer.group = log_rates.dimensions()[1];
  layer.key_dim = matrices->dimensions()[2];
  layer.value_dim = norm_scale.element_count();
  layer.conv_size = conv.dimensions()[2];
  layer.eps = eps;
  layer.row_offsets = row_offsets.typed_data();
  layer.sizes = sizes.typed_data();
  layer.sources = sources.typed_data();
  layer.destinations = destinations.typed_data();
  layer.ba = ba.typed_data();
  layer.log_rates = log_rates.typed_data();
  layer.step_biases = step_biases.typed_data();
  layer.matrices = matrices->typed_data();
  layer.tails = tails->typed_data();
  if (layer.key_dim % LANES || layer.value_dim % delta_net::kStripWidth) {
    return Error::InvalidArgument("the native delta-net kernel has no version for these head sizes");
  }
  return with_type_of(qkvz, [&](auto number) {
    using T = decltype(number);
    delta_net::run(*threads, layer, as<T>(qkvz), as<T>(conv), as<T>(norm_scale), as<T>(*output));
  });
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jaxserve_rms_norm, rms_norm_handler,
    ffi::Ffi::Bind().Arg<AnyBuffer>().Arg<AnyBuffer>().Attr<float>("eps").Attr<float>("offset").Ret<AnyBuffer>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxserve_activate, activate_handler,
                              ffi::Ffi::Bind()
                                  .Arg<AnyBuffer>()
                                  .Attr<float>("slope")
                                  .Attr<float>("cubic")
                                  .Attr<float>("limit")
                                  .Attr<float>("up_offset")
                                  .Ret<AnyBuffer>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jaxserve_grouped_matmul, grouped_matmul_handler,
    ffi::Ffi::Bind().Arg<AnyBuffer>().Arg<AnyBuffer>().Arg<Integers>().Arg<Integers>().Ret<AnyBuffer>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxserve_matmul, matmul_handler,
                              ffi::Ffi::Bind().Arg<AnyBuffer>().Arg<AnyBuffer>().Ret<AnyBuffer>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxserve_attention, attention_handler,
                              ffi::Ffi::Bind()
                                  .Arg<AnyBuffer>()
                                  .Arg<AnyBuffer>()
                                  .Arg<Integers>()
                                  .Arg<Integers>()
                                  .Arg<Integers>()
                                  .Arg<Integers>()
                                  .Arg<Numbers>()
                                  .Arg<Numbers>()
                                  .Arg<Numbers>()
                                  .Arg<Numbers>()
                                  .Attr<int64_t>("page_size")
                                  .Attr<int64_t>("window")
                                  .Attr<float>("scale")
                                  .Attr<bool>("has_rope")
                                  .Attr<bool>("is_fp8")
                                  .Attr<bool>("has_sinks")
                                  .Ret<AnyBuffer>()
                                  .Ret<AnyBuffer>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxserve_delta_net, delta_net_handler,
                              ffi::Ffi::Bind()
                                  .Arg<AnyBuffer>()
                                  .Arg<Numbers>()
                                  .Arg<AnyBuffer>()
                                  .Arg<Numbers>()
                                  .Arg<Numbers>()
                                  .Arg<AnyBuffer>()
                                  .Arg<Numbers>()
                                  .Arg<Numbers>()
                                  .Arg<Integers>()
                                  .Arg<Integers>()
                                  .Arg<Integers>()
                                  .Arg<Integers>()
                                  .Attr<float>("eps")
                                  .Ret<AnyBuffer>()
                                  .Ret<Numbers>()
                                  .Ret<Numbers>());
