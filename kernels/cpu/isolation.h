// XLA lays a program's intermediate arrays out in one allocation, and borrows others from NumPy. To AddressSanitizer,
// a read past the end of such an array is a read of its neighbour, and no fault.
#pragma once

#include "xla/ffi/api/ffi.h"

namespace harness {

// Calls the handler with each array in an allocation of exactly its size, and copies the results back.
XLA_FFI_Error* CallIsolated(const xla::ffi::Ffi& handler, XLA_FFI_CallFrame* frame);

}  // namespace harness
