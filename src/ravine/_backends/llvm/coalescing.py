"""Sums a sparse gradient's repeated rows in one pass, through a hash table. torch's `coalesce` sorts."""

import ctypes

import torch
from torch import Tensor

from ravine._backends.llvm.jit import Compiler

# The table lies after the list. Each of its 2**bits entries is a place in the list, or -1.
_TEXT = """
declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)

define i64 @run(ptr %indices, ptr noalias %values, ptr %list, ptr noalias %sums,
                i64 %count, i64 %bytes, i64 %limit, i64 %bits) nounwind {
entry:
%table = getelementptr i64, ptr %list, i64 %count
%table_bytes = shl i64 8, %bits
call void @llvm.memset.p0.i64(ptr %table, i8 -1, i64 %table_bytes, i1 false)
%shift = sub i64 64, %bits
%stride = shl i64 1, %shift
br label %each
each:
%turn = phi i64 [0, %entry], [%next_turn, %done]
%listed = phi i64 [0, %entry], [%now_listed, %done]
%index.at = getelementptr i64, ptr %indices, i64 %turn
%index = load i64, ptr %index.at
%first_hash = mul i64 %index, -7046029254386353131
%row.start = mul i64 %turn, %bytes
%row = getelementptr i8, ptr %values, i64 %row.start
%is_inside = icmp ult i64 %index, %limit
br i1 %is_inside, label %probe, label %finish
probe:
%hash = phi i64 [%first_hash, %each], [%next_hash, %compare]
%slot = lshr i64 %hash, %shift
%found.at = getelementptr i64, ptr %table, i64 %slot
%found = load i64, ptr %found.at
%is_new = icmp slt i64 %found, 0
%place = select i1 %is_new, i64 %listed, i64 %found
%known.at = getelementptr i64, ptr %list, i64 %place
%sum.start = mul i64 %place, %bytes
%sum = getelementptr i8, ptr %sums, i64 %sum.start
br i1 %is_new, label %append, label %compare
compare:
%known = load i64, ptr %known.at
%next_hash = add i64 %hash, %stride
%is_same = icmp eq i64 %known, %index
br i1 %is_same, label %add, label %probe
append:
store i64 %place, ptr %found.at
store i64 %index, ptr %known.at
call void @llvm.memcpy.p0.p0.i64(ptr %sum, ptr %row, i64 %bytes, i1 false)
%longer = add i64 %listed, 1
br label %done
add:
%byte = phi i64 [0, %compare], [%next_byte, %add]
%term.at = getelementptr i8, ptr %row, i64 %byte
%old.at = getelementptr i8, ptr %sum, i64 %byte
%term = load float, ptr %term.at
%old = load float, ptr %old.at
%new = fadd float %old, %term
store float %new, ptr %old.at
%next_byte = add nuw i64 %byte, 4
%more_bytes = icmp ult i64 %next_byte, %bytes
br i1 %more_bytes, label %add, label %done, !llvm.loop !0
done:
%now_listed = phi i64 [%longer, %append], [%listed, %add]
%next_turn = add i64 %turn, 1
%more = icmp ult i64 %next_turn, %count
br i1 %more, label %each, label %finish
finish:
%result = phi i64 [0, %each], [%now_listed, %done]
ret i64 %result
}
!0 = distinct !{!0, !{!"llvm.loop.vectorize.enable", i1 true}}
"""


class Coalescer:
    def __init__(self) -> None:
        self._compiler = Compiler()
        prototype = ctypes.PYFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 4, *[ctypes.c_int64] * 4)
        self._run = prototype(self._compiler.address(_TEXT))

    def __call__(self, indices: Tensor, values: Tensor, limit: int) -> tuple[Tensor, Tensor] | None:
        """Takes plain, contiguous int64 and fp32 that are not empty. None if an index is out of range."""
        bits = (count := indices.numel()).bit_length() + 1
        listed, sums = indices.new_empty(count + (1 << bits)), torch.empty_like(values)
        pointers = map(Tensor.data_ptr, (indices, values, listed, sums))
        distinct = self._run(*pointers, count, values.nbytes // count, limit, bits)
        return (listed[:distinct], sums[:distinct]) if distinct else None
