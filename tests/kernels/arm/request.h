// A call of a kernel as a string of bytes, which any build of the library can run with no XLA.
#pragma once

#include <cstdint>
#include <cstdio>
#include <string>
#include <vector>

#include "xla/ffi/api/c_api.h"

namespace relay {

struct Array {
  XLA_FFI_DataType dtype;
  std::vector<int64_t> shape;
  size_t memory;  // A result that is aliased to an argument has the same number.
};

struct Attribute {
  std::string name;
  XLA_FFI_AttrType type;  // A scalar or an array.
  XLA_FFI_DataType dtype;
  size_t count;
  std::string bytes;
};

// With no results, it asks a plain function of at most one integer.
struct Request {
  std::string function;
  int64_t integer = 0;
  std::vector<Array> arguments, results;
  std::vector<Attribute> attributes;
  std::vector<std::string> memories;
};

struct Reply {
  std::string error;
  int64_t integer = 0;
  std::vector<std::string> results;
};

// Runs a request in a library that `dlopen` has opened.
Reply Run(void* library, Request request);

// Both machines are 64-bit and little-endian, so numbers travel as they are. One list of fields serves both directions.
class Pipe {
 public:
  Pipe(FILE* file, bool writes) : file_(file), writes_(writes) {}

  // Returns false if the other end has gone.
  template <typename Message>
  bool Transfer(Message& message) {
    Field(message);
    return is_open_ && (!writes_ || std::fflush(file_) == 0);
  }

 private:
  void Bytes(void* data, size_t size) {
    is_open_ = is_open_ && size == (writes_ ? std::fwrite(data, 1, size, file_) : std::fread(data, 1, size, file_));
  }

  template <typename... Fields>
  void Each(Fields&... fields) {
    (Field(fields), ...);
  }

  template <typename Sequence>
  void Length(Sequence& sequence) {
    size_t size = sequence.size();
    Field(size);
    sequence.resize(is_open_ ? size : 0);
  }

  template <typename Number>
  void Field(Number& number) {
    Bytes(&number, sizeof(number));
  }

  template <typename Item>
  void Field(std::vector<Item>& items) {
    Length(items);
    for (Item& item : items) Field(item);
  }

  void Field(std::string& text) {
    Length(text);
    Bytes(text.data(), text.size());
  }

  void Field(Array& a) { Each(a.dtype, a.shape, a.memory); }
  void Field(Attribute& a) { Each(a.name, a.type, a.dtype, a.count, a.bytes); }
  void Field(Request& r) { Each(r.function, r.integer, r.arguments, r.results, r.attributes, r.memories); }
  void Field(Reply& r) { Each(r.error, r.integer, r.results); }

  FILE* const file_;
  const bool writes_;
  bool is_open_ = true;
};

}  // namespace relay
