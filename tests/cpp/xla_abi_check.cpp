// Compiles only if our view of XLA's structs agrees with the header that jaxlib ships.
#include "bindings/xla_abi.h"
#include "xla/ffi/api/c_api.h"

using namespace fused_xent::xla;

#define SAME(Ours, ours, Theirs, theirs)                                      \
  static_assert(offsetof(Ours, ours) == offsetof(XLA_FFI_##Theirs, theirs) && \
                sizeof(Ours::ours) == sizeof(XLA_FFI_##Theirs::theirs))
#define EQUAL(ours, theirs) static_assert(int{ours} == int{XLA_FFI_##theirs})

SAME(Buffers, count, Rets, size);
EQUAL(kFloat16, DataType_F16);
EQUAL(kFloat32, DataType_F32);
EQUAL(kFloat64, DataType_F64);
EQUAL(kBfloat16, DataType_BF16);
EQUAL(kInternalError, Error_Code_INTERNAL);
EQUAL(kMetadataQuery, Extension_Metadata);

SAME(Extension, kind, Extension_Base, type);
SAME(Prefix, extensions, CallFrame, extension_start);
SAME(Prefix, size, Error_Create_Args, struct_size);
SAME(Prefix, extensions, Error_Create_Args, extension_start);
SAME(Version, major, Api_Version, major_version);
SAME(Version, minor, Api_Version, minor_version);
SAME(Metadata, version, Metadata, api_version);
SAME(Metadata, traits, Metadata, traits);
SAME(MetadataQuery, answer, Metadata_Extension, metadata);
SAME(NewError, message, Error_Create_Args, message);
SAME(NewError, code, Error_Create_Args, errc);
SAME(Runtime, version, Api, api_version);
SAME(Runtime, make_error, Api, XLA_FFI_Error_Create);
SAME(Buffer, type, Buffer, dtype);
SAME(Buffer, data, Buffer, data);
SAME(Buffer, axes, Buffer, rank);
SAME(Buffer, shape, Buffer, dims);
SAME(Buffers, count, Args, size);
SAME(Buffers, items, Args, args);
SAME(Buffers, items, Rets, rets);
SAME(ArrayAttribute, data, Array, data);
SAME(Attributes, items, Attrs, attrs);
SAME(Call, runtime, CallFrame, api);
SAME(Call, operands, CallFrame, args);
SAME(Call, results, CallFrame, rets);
SAME(Call, attributes, CallFrame, attrs);
