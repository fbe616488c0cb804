// The parts of XLA's C interface for custom calls that we use, so that no build needs jaxlib.
// tests/cpp/xla_abi_check.cpp holds them against jaxlib's own header.
#pragma once

#include <cstddef>
#include <cstdint>

namespace fused_xent::xla {

enum ElementType { kFloat16 = 10, kFloat32 = 11, kFloat64 = 12, kBfloat16 = 16 };
enum ErrorCode { kInternalError = 13 };
enum ExtensionKind { kMetadataQuery = 1 };

struct Extension {
  std::size_t size;
  ExtensionKind kind;
  Extension* next;
};

// Most structs begin with their own size and a list of extensions.
struct Prefix {
  std::size_t size;
  Extension* extensions;
};

struct Version {
  Prefix prefix;
  int major, minor;
};

struct Metadata {
  std::size_t size;
  Version version;
  std::uint32_t traits;
};

struct MetadataQuery {
  Extension extension;
  Metadata* answer;
};

struct Error;
struct NewError {
  Prefix prefix;
  const char* message;
  ErrorCode code;
};

struct Runtime {
  Prefix prefix;
  Version version;
  const void* internals;
  Error* (*make_error)(NewError*);
};

struct Buffer {
  Prefix prefix;
  ElementType type;
  void* data;
  std::int64_t axes;
  const std::int64_t* shape;
};

struct Buffers {
  Prefix prefix;
  std::int64_t count;
  const void* kinds;
  const Buffer* const* items;
};

struct ArrayAttribute {
  ElementType type;
  std::size_t count;
  const void* data;
};

struct Attributes {
  Prefix prefix;
  std::int64_t count;
  const void *kinds, *names;
  const void* const* items;
};

struct Call {
  Prefix prefix;
  const Runtime* runtime;
  void* context;
  int stage;
  Buffers operands, results;
  Attributes attributes;
};

}  // namespace fused_xent::xla
