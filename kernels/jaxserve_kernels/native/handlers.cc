// The XLA FFI handlers, which pass XLA's buffers to the kernels.
#include "attention.h"
#include "matmul.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;
using ffi::AnyBuffer;
using ffi::Error;
using Integers = ffi::Buffer<ffi::S32>;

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

static Error attention_handler(AnyBuffer queries, AnyBuffer pool, Integers offsets, Integers lengths, Integers slots,
                               Integers table, int64_t window, ffi::Result<AnyBuffer> attended) {
  auto shape = queries.dimensions();
  attention::Batch batch{shape[0],
                         shape[1],
                         shape[2],
                         shape[3],
                         pool.dimensions()[3],
                         lengths.dimensions()[0],
                         table.dimensions()[1],
                         window,
                         offsets.typed_data(),
                         lengths.typed_data(),
                         slots.typed_data(),
                         table.typed_data()};
  if (batch.dim % 8 || batch.dim > attention::kMaxDim) {
    return Error::InvalidArgument("native attention has no version for this head size");
  }
  if (queries.element_type() == ffi::BF16) {
    attention::run(*threads, batch, as<Bfloat16>(queries), as<Bfloat16>(pool), as<Bfloat16>(*attended));
  } else if (queries.element_type() == ffi::F32) {
    attention::run(*threads, batch, as<float>(queries), as<float>(pool), as<float>(*attended));
  } else {
    return Error::InvalidArgument("native attention has no version for this type");
  }
  return Error::Success();
}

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
                                  .Attr<int64_t>("window")
                                  .Ret<AnyBuffer>());
