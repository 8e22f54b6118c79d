"""Fingerprints from a compiled loop that reads torch's own fields. It writes none of them."""

import ctypes
from typing import Any

import numpy as np
import torch

from ravine._backends.fingerprints.fields import DTYPES, Fields, find_fields, word
from ravine._backends.fingerprints.portable import Fingerprints
from ravine._backends.llvm.builder import read_words
from ravine._backends.llvm.jit import Compiler
from ravine._torch import address_of


def _mixed(result: str, digest: str, *names: str) -> str:
    """Each round is one-to-one, so a change of a single field always shows."""
    lines = []
    for name in names:
        lines += [
            f"%{name}.in = xor i64 {digest}, %{name}",
            f"%{name}.spread = mul i64 %{name}.in, -7046029254386353131",
            f"%{name}.high = lshr i64 %{name}.spread, 29",
            f"%{name}.out = xor i64 %{name}.spread, %{name}.high",
        ]
        digest = f"%{name}.out"
    return "\n".join([*lines, f"%{result} = add i64 {digest}, 1"])


def _prefetched(base: str, *fields: int) -> str:
    return "\n".join(
        f"%{base}.{index} = getelementptr i64, ptr %{base}, i64 {index}\n"
        f"call void @llvm.prefetch.p0(ptr %{base}.{index}, i32 0, i32 2, i32 1)"
        for index in fields
    )


def _python(name: str) -> str:
    return f"inttoptr (i64 {ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value} to ptr)"


def _text(at: Fields) -> str:
    """A tensor of more dimensions than fit inside the TensorImpl gets the digest 0, as does another dtype."""
    samples = [torch.empty(0, dtype=dtype, device="cpu") for dtype in DTYPES]
    itemsizes = {word(address_of(each), at.dtype_and_device) & 0xFF: each.itemsize for each in samples}
    return f"""
declare void @llvm.prefetch.p0(ptr, i32, i32, i32)
@itemsizes = internal constant [256 x i64] [{", ".join(f"i64 {itemsizes.get(n, 0)}" for n in range(256))}]

define void @run(ptr %list, i64 %count, ptr %result) nounwind {{
entry:
%digests = call ptr {_python("PyByteArray_AsString")}(ptr %result)
%addresses = getelementptr i64, ptr %digests, i64 %count
br label %find
find:
%place = phi i64 [0, %entry], [%next_place, %found_impl]
%object = call ptr {_python("PyList_GetItem")}(ptr %list, i64 %place)
{read_words("object", object_kind=at.kind)}
%subtype = call i32 {_python("PyType_IsSubtype")}(i64 %object_kind, i64 {id(torch.Tensor)})
%has_impl = icmp ne i32 %subtype, 0
br i1 %has_impl, label %take_impl, label %found_impl
take_impl:
{read_words("object", "ptr", object_impl=at.impl)}
{_prefetched("object_impl", at.storage, at.sizes, at.offset, at.keys)}
br label %found_impl
found_impl:
%impl_or_null = phi ptr [null, %find], [%object_impl, %take_impl]
%kind.to = getelementptr i64, ptr %digests, i64 %place
store i64 %object_kind, ptr %kind.to
%impl.to = getelementptr i64, ptr %addresses, i64 %place
store ptr %impl_or_null, ptr %impl.to
%next_place = add i64 %place, 1
%has_all = icmp eq i64 %next_place, %count
br i1 %has_all, label %each, label %find
each:
%index = phi i64 [0, %found_impl], [%next, %done]
{read_words("digests", kind="%index")}
{read_words("addresses", "ptr", impl="%index")}
%is_tensor = icmp ne ptr %impl, null
br i1 %is_tensor, label %tensor, label %done
tensor:
{read_words("impl", "ptr", storage=at.storage)}
{read_words("impl", ndim=at.ndim, offset=at.offset, types_and_flags=at.dtype_and_device, keys=at.keys)}
%types = and i64 %types_and_flags, {(1 << 40) - 1}
%dtype = and i64 %types, 255
%itemsize.at = getelementptr i64, ptr @itemsizes, i64 %dtype
%itemsize = load i64, ptr %itemsize.at
%has_storage = icmp ne ptr %storage, null
%has_itemsize = icmp ne i64 %itemsize, 0
%is_inline = icmp ule i64 %ndim, {at.strides - at.sizes}
%is_dense = and i1 %has_storage, %has_itemsize
%is_known = and i1 %is_dense, %is_inline
br i1 %is_known, label %known, label %done
known:
{read_words("storage", data=at.data, deleter=at.deleter, nbytes=at.nbytes)}
{_mixed("of_fields", "0", "kind", "types", "keys", "deleter", "ndim")}
br label %dimensions
dimensions:
%dim = phi i64 [0, %known], [%next_dim, %dimension]
%digest = phi i64 [%of_fields, %known], [%with_dim, %dimension]
%last = phi i64 [%offset, %known], [%further, %dimension]
%numel = phi i64 [1, %known], [%product, %dimension]
%has_more = icmp ult i64 %dim, %ndim
br i1 %has_more, label %dimension, label %measured
dimension:
%of_dim = getelementptr i64, ptr %impl, i64 %dim
{read_words("of_dim", size=at.sizes, stride=at.strides)}
{_mixed("with_dim", "%digest", "size", "stride")}
%steps = sub i64 %size, 1
%reach = mul i64 %steps, %stride
%further = add i64 %last, %reach
%product = mul i64 %numel, %size
%next_dim = add i64 %dim, 1
br label %dimensions
measured:
%last_byte = mul i64 %last, %itemsize
%spare = sub i64 %nbytes, %last_byte
%is_inside = icmp sge i64 %spare, %itemsize
%is_empty = icmp eq i64 %numel, 0
%fits = or i1 %is_inside, %is_empty
%sound = select i1 %fits, i64 %digest, i64 0
%skipped = mul i64 %offset, %itemsize
%start = add i64 %data, %skipped
%first = select i1 %is_empty, i64 0, i64 %start
br label %done
done:
%found = phi i64 [0, %each], [0, %tensor], [%sound, %measured]
%address = phi i64 [0, %each], [0, %tensor], [%first, %measured]
store i64 %found, ptr %kind.at
store i64 %address, ptr %impl.at
%next = add i64 %index, 1
%is_last = icmp eq i64 %next, %count
br i1 %is_last, label %finish, label %each
finish:
ret void
}}
"""


class CompiledReader:
    def __init__(self) -> None:
        self._compiler = Compiler()
        # This kind of function keeps the interpreter's lock, so no other thread changes a tensor meanwhile.
        prototype = ctypes.PYFUNCTYPE(None, ctypes.py_object, ctypes.c_int64, ctypes.py_object)
        self._run = prototype(self._compiler.address(_text(find_fields())))

    def __call__(self, objects: list[Any]) -> Fingerprints:
        """For at least one object."""
        result = bytearray(16 * len(objects))
        self._run(objects, len(objects), result)
        return np.ndarray((2, len(objects)), np.int64, result)
